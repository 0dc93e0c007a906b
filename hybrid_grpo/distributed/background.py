"""Runs work on a daemon thread or in a helper process, and ends a process when its parent has exited.

Helper processes import this module, so it must import only the standard library and modules that do the same.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Event, Thread

from hybrid_grpo.distributed import stop
from hybrid_grpo.distributed.node import process_status

PARENT_POLL_SECONDS = 0.1
PACKAGE_ROOT = str(Path(__file__).parents[2])  # the folder from which `hybrid_grpo` is imported


def in_background[T](work: Callable[[], T]) -> Future[T]:
    """Run `work` on a daemon thread, and return its future.

    An executor would not do: its threads are joined at exit, so a failed run would wait for its last batch.
    """
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def start_helper(function: Callable[..., object], *args: object, new_group: bool = False) -> subprocess.Popen[bytes]:
    """Call a module-level function in a new interpreter that has no site-packages, with `args` as strings.

    The helper's stdin is a pipe, and it shares our stderr. It blocks the stop signals, which SLURM and Ctrl-C send to
    every process, so it must exit by itself. With `new_group`, it leads a new process group.
    """
    name = function.__name__
    code = f"import sys; sys.path.append({PACKAGE_ROOT!r}); from {function.__module__} import {name}; "
    command = [sys.executable, "-I", "-S", "-c", f"{code}{name}(*sys.argv[1:])", *map(str, args)]
    with stop.signals_blocked():
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, process_group=0 if new_group else None
        )


def exit_with_parent(parent: int, kill_group: bool = False) -> Thread:
    """Start a thread that ends this process once `parent`, the id of its parent or of an earlier ancestor, has exited.

    With `kill_group`, the thread kills this process's whole group. The thread needs the GIL, so a process that may get
    stuck in C code uses `start_guarded_group`. Linux's PR_SET_PDEATHSIG would not do: it fires when the parent's
    *thread* ends, and covers neither a grandparent nor a group.
    """

    def watch() -> None:
        while _is_running(parent):
            Event().wait(PARENT_POLL_SECONDS)  # unlike time.sleep, the watchdog's report knows this wait as idle
        if kill_group:
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    thread = Thread(target=watch, name="exit-with-parent", daemon=True)
    thread.start()
    return thread


def start_guarded_group() -> subprocess.Popen[bytes]:
    """Start a helper that leads a new process group, and kills that group once this process has exited."""
    return start_helper(_guard_group, os.getpid(), new_group=True)


def _guard_group(parent: str) -> None:
    exit_with_parent(int(parent), kill_group=True).join()


def _is_running(pid: int) -> bool:
    """Return whether the process exists and is not a zombie."""
    if os.getppid() == pid:
        return True
    try:
        state = process_status(str(pid))[0]
    except (FileNotFoundError, ProcessLookupError):
        return False
    except OSError:  # out of file descriptors, for example: ask again later
        return True
    return state not in ("Z", "X")
