"""Runs users' functions on daemon threads, where they can be interrupted and never delay the process's exit."""

import asyncio
import ctypes
import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from itertools import dropwhile
from queue import SimpleQueue
from typing import Any

from hybrid_grpo.plugins.loader import event_loop

_FRAMEWORK_MODULES = ("hybrid_grpo.", "asyncio", "concurrent.")


class _Cancelled(BaseException):
    """Raised inside a cancelled call. It is not an Exception, because a tool may catch those."""


class ThreadCall(Future[Any]):
    """The future of a function call that can be cancelled while it runs. It is done once the function has exited."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._function, self._lock, self._interruptible = function, threading.Lock(), True
        self._thread_id: int | None = None

    def cancel(self) -> bool:
        """Raise _Cancelled in the thread when it next runs Python code, so that an endless loop releases the GIL."""
        with self._lock:
            if self._interruptible and self._thread_id:
                thread = ctypes.c_ulong(self._thread_id)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Cancelled))
            self._interruptible = False
        return False

    def run(self) -> None:
        """Call the function on this thread."""
        set_outcome = cancelled = partial(self.set_exception, CancelledError())
        try:
            with self._lock:
                self._thread_id, wanted = threading.get_ident(), self._interruptible
            if wanted:
                set_outcome = self._call()
            with self._lock:
                self._interruptible = False
        except _Cancelled:
            set_outcome = cancelled
        set_outcome()

    def _call(self) -> partial[None]:
        try:
            return partial(self.set_result, self._function())
        except StopIteration as error:  # asyncio can't propagate StopIteration, so the caller would hang
            return partial(self.set_exception, RuntimeError(f"the function raised {error!r}"))
        except (Exception, SystemExit) as error:
            return partial(self.set_exception, error)


def in_new_thread(function: Callable[[], Any]) -> ThreadCall:
    call = ThreadCall(function)
    threading.Thread(target=call.run, name="scheduler", daemon=True).start()
    return call


class DaemonThreads(ThreadPoolExecutor):
    """Starts a daemon thread for each call. A pool would run out as calls hang, and Python would join it at exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return in_new_thread(partial(function, *args, **kwargs))


class SerialThread:
    """One daemon thread that runs calls in order."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[ThreadCall | None] = SimpleQueue()
        threading.Thread(target=self._run, name="environment", daemon=True).start()

    def submit(self, function: Callable[[], Any]) -> ThreadCall:
        call = ThreadCall(function)
        self._calls.put(call)
        return call

    def stop(self) -> None:
        """End the thread after the calls that have been submitted."""
        self._calls.put(None)

    def _run(self) -> None:
        for call in iter(self._calls.get, None):
            call.run()


def call_and_wait(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an ordinary or async function from a thread. Cancelling the thread's call cancels the coroutine too."""
    result = function(*args, **kwargs)
    if not inspect.isawaitable(result):
        return result
    task = asyncio.run_coroutine_threadsafe(_without_exit(result), event_loop())
    # A bare lock, since an interrupt inside `concurrent.futures.wait` could leave the future locked.
    done = threading.Lock()
    done.acquire()
    try:
        task.add_done_callback(lambda _: done.release())
        while not done.acquire(timeout=0.1):  # a thread can be interrupted only between waits
            pass
        return task.result()
    finally:
        task.cancel()


async def _without_exit(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # it would end the event loop
        raise RuntimeError("the function called exit()") from error


def user_traceback(error: BaseException) -> str:
    """Format a traceback from the first frame in the user's own code, or in full if it has no such frame."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = list(dropwhile(lambda frame: frame[0].f_globals.get("__name__", "").startswith(_FRAMEWORK_MODULES), frames))
    lines = traceback.StackSummary.extract(iter(own or frames)).format() + traceback.format_exception_only(error)
    return "".join(lines).rstrip()
