"""Requests to save and stop: SIGTERM, SIGUSR1, a first Ctrl-C, or a stop file.

A request ends sampling and scoring at once, and lets an update or a save finish. Imports no torch, to load fast.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from hybrid_grpo.errors import Stopped

if TYPE_CHECKING:
    from hybrid_grpo.distributed.world import World

STOP_FILE = "HYBRID_GRPO_STOP_FILE"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
POLL_SECONDS = 0.25
# No checkpoint holds the weights that --async_generate's batch is sampled from, so that batch gets some time to finish.
ASYNC_GRACE_SECONDS = 10.0

_received: set[int] = set()
_previous_handlers: dict[signal.Signals, Any] = {}  # to restore when the outermost block ends
_noticed_at: float | None = None  # when `following_requests` learnt that some rank was asked to stop
_is_hung = False
_abandonable: list[None] = []  # one entry for each `abandonable` block that a thread is in
_grace: ContextVar[float] = ContextVar("grace", default=0.0)


class Interrupted(BaseException):
    """Ends this rank's sampling or scoring. Not an Exception, so that no retry and no user's code swallows it.

    `World.sync_errors` turns it into Stopped on all ranks.
    """


def stop_requested(world: "World") -> bool:
    """Return whether any rank has been asked to stop. All ranks call this together, and get the same answer."""
    return any(world.gather(_asked_here()))


def stop_before_training(world: "World") -> None:
    """Raise Stopped on every rank if a stop has already been requested. All ranks call this together."""
    if stop_requested(world):
        cause = f"{path} exists ({STOP_FILE})" if (path := _stop_file()) else "a stop was requested"
        raise Stopped(f"Stopped before training, because {cause}. There was nothing new to save.")


@contextmanager
def following_requests(store: Any, is_main: bool) -> Iterator[None]:
    """Run a thread that shares stop requests between the ranks through torch's `store`, and interrupts scoring.

    It needs no collective, so it works while the ranks wait for each other.
    """
    global _noticed_at, _is_hung
    finished, main = threading.Event(), threading.main_thread().ident or 0

    def follow() -> None:
        with suppress(RuntimeError):  # the store has gone with rank 0, which the launcher reports
            # Only one rank polls the stop file, which may be on a shared file system.
            while not (_asked_here(check_file=is_main) or store.check(["stop"])):
                if finished.wait(POLL_SECONDS):
                    return
            _notice_request()
            store.set("stop", "1")
        if is_main and _noticed_at and not _is_hung and signal.SIGINT not in _received:
            _say("Stop requested: saving the last finished step.")
        while _noticed_at and not finished.wait(POLL_SECONDS):  # again and again, since a bare `except:` swallows it
            if is_listening() and _is_interruptible(sys._current_frames()[main]):
                signal.pthread_kill(main, signal.SIGUSR1)

    thread = threading.Thread(target=follow, name="stop-requests", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join(4 * POLL_SECONDS)
        _noticed_at, _is_hung = None, False


def is_due() -> bool:
    """Return whether this thread should abandon its sampling or scoring now."""
    return _noticed_at is not None and time.monotonic() >= _noticed_at + _grace.get()


@contextmanager
def after_grace(seconds: float) -> Iterator[None]:
    """Let this thread's sampling and scoring in the block go on for `seconds` after a stop request."""
    token = _grace.set(seconds)
    try:
        yield
    finally:
        _grace.reset(token)


@contextmanager
def abandonable() -> Iterator[None]:
    """Mark work that a stop request ends early. If it hangs, the watchdog makes such a request before it exits."""
    _abandonable.append(None)
    try:
        yield
    finally:
        _abandonable.pop()


def can_abandon() -> bool:
    """Return whether this process is in an `abandonable` block."""
    return bool(_abandonable)


def run_interruptibly[T](work: Callable[[], T]) -> T:
    """Call `work` on the main thread. A stop request raises Interrupted in it, even while it sleeps or waits.

    The result of work that has just finished is dropped too, since the update may take longer than a scheduler waits.
    """
    with abandonable():
        result = _interruptible_call(work)
    if _asked_here():
        _notice_request()
    if is_due():
        raise Interrupted
    return result


def request_after_hang() -> None:
    """Request a stop on behalf of the watchdog."""
    global _is_hung
    _is_hung = True


def signalled() -> bool:
    """Return whether this process has received a signal that requests a stop."""
    return bool(_received)


def is_listening() -> bool:
    """Return whether SIGTERM and SIGUSR1 are currently treated as stop requests."""
    return signal.SIGTERM in _previous_handlers


def listening() -> AbstractContextManager[None]:
    """Treat SIGTERM and SIGUSR1 as stop requests in the block. Use only around work that calls `stop_requested`."""
    return _handling(dict.fromkeys(STOP_SIGNALS, _record_signal))


def interruptible(*fatal: signal.Signals) -> AbstractContextManager[None]:
    """Inside `listening`, treat the first Ctrl-C as a stop request too. After it, the `fatal` signals act as usual."""

    def interrupted(number: int, frame: object) -> None:
        _received.add(number)
        for other in fatal:
            signal.signal(other, _previous_handlers[other])
        if os.environ.get("RANK", "0") == "0":
            _say("\nSaving the last finished step. Ctrl-C again ends the run now, without saving.")

    in_background = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    return _handling({signal.SIGINT: interrupted} if is_listening() and not in_background else {})


@contextmanager
def signals_blocked() -> Iterator[None]:
    """Block the stop signals. A process started in the block receives them once it calls `set_rank_handlers`."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def set_rank_handlers(listen: bool) -> None:
    """Install the permanent signal handlers of a rank that `start_ranks` started, and unblock the signals.

    The rank ignores Ctrl-C, which also reaches the launcher. The launcher decides what it means.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in STOP_SIGNALS if listen else ():
        signal.signal(number, _record_signal)
        _previous_handlers[number] = signal.SIG_DFL
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [*STOP_SIGNALS, signal.SIGINT])


@contextmanager
def _handling(handlers: dict[signal.Signals, Any]) -> Iterator[None]:
    """Install the handlers for the block. Blocks can nest, and the outermost restores the previous handlers."""
    on_main_thread = threading.current_thread() is threading.main_thread()  # only it may set handlers
    installed = [number for number in handlers if on_main_thread and number not in _previous_handlers]
    for number in installed:
        _previous_handlers[number] = signal.signal(number, handlers[number]) or signal.SIG_DFL
    try:
        yield
    finally:
        _restore_handlers(installed)


def _record_signal(number: int, frame: FrameType | None) -> None:
    _received.add(number)
    if is_due() and _is_interruptible(frame):
        raise Interrupted


def _is_interruptible(frame: FrameType | None) -> bool:
    """Return whether the frame is inside `run_interruptibly`. The stack, unlike a flag, is right at every instant."""
    return any(each.f_code is _interruptible_call.__code__ for each, _ in traceback.walk_stack(frame))


def _interruptible_call[T](work: Callable[[], T]) -> T:
    return work()


def _notice_request() -> None:
    global _noticed_at
    _noticed_at = _noticed_at or time.monotonic()


def _asked_here(check_file: bool = True) -> bool:
    return signalled() or _is_hung or (check_file and _stop_file() is not None)


def _say(line: str) -> None:
    with suppress(OSError):  # the signal may have ended the reader of our stderr
        os.write(2, f"{line}\n".encode())


def _stop_file() -> Path | None:
    name = os.environ.get(STOP_FILE)
    return Path(name) if name and Path(name).exists() else None


def _restore_handlers(numbers: list[signal.Signals]) -> None:
    for number in _previous_handlers.keys() & numbers:
        signal.signal(number, _previous_handlers.pop(number))
    if not _previous_handlers:
        _received.clear()


# A pool of forked workers is ended with SIGTERM, and would wait forever for workers that only recorded the signal.
os.register_at_fork(after_in_child=lambda: _restore_handlers(list(_previous_handlers)))
