"""Work on a thread that nothing has to wait for."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


def in_background[T](work: Callable[[], T]) -> Future[T]:
    """An executor's threads are joined at exit, so a run that has failed would wait for its last batch."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
