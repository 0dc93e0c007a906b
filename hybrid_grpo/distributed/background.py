"""Runs work beside a rank: on a daemon thread, or in a helper process."""

import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from types import ModuleType

from hybrid_grpo.distributed import stop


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


def start_sidecar(script: ModuleType, *args: object) -> subprocess.Popen[bytes]:
    """Runs a module that imports the standard library alone, with a pipe for its input and our stderr for its output.

    It never sees a request to stop, which SLURM and Ctrl-C send to every process, so it must end with its input.
    """
    command = [sys.executable, "-I", "-S", str(script.__file__), *map(str, args)]
    with stop.held_back():
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
