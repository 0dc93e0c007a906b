"""Runs a plugin's blocking code so that it can be given up."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any


class DaemonThreads(ThreadPoolExecutor):
    """A thread for each call. A pool's threads would run out as calls hang, and Python waits for them at exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return _Call(partial(function, *args, **kwargs))


class _Cancelled(BaseException):
    """Not an Exception, which a tool may well catch."""


class _Call(Future[Any]):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._lock, self._interruptible = threading.Lock(), True
        self._thread = threading.Thread(target=self._run, args=(function,), name="scheduler", daemon=True)
        self._thread.start()

    def cancel(self) -> bool:
        """Raises in the thread when it next runs Python code, so that an endless loop stops taking the GIL."""
        with self._lock:
            if self._interruptible:
                self._interruptible = False
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Cancelled))
        return False

    def _run(self, function: Callable[[], Any]) -> None:
        with suppress(_Cancelled):
            try:
                settle = partial(self.set_result, function())
            except StopIteration as error:  # asyncio can't pass this one on, and the caller would wait for ever
                settle = partial(self.set_exception, RuntimeError(f"the function raised {error!r}"))
            except (Exception, SystemExit) as error:
                settle = partial(self.set_exception, error)
            with self._lock:
                wanted, self._interruptible = self._interruptible, False
            if wanted:
                settle()
