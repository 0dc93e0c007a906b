"""Requests to save and stop: SIGTERM, SIGUSR1, a first Ctrl-C, or a stop file. Imports no torch, to load fast."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hybrid_grpo.errors import Stopped

if TYPE_CHECKING:
    from hybrid_grpo.distributed.world import World

STOP_FILE = "HYBRID_GRPO_STOP_FILE"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_received: set[int] = set()
_previous_handlers: dict[signal.Signals, Any] = {}  # to restore when the outermost block ends


def stop_requested(world: "World") -> bool:
    """Return whether any rank has been asked to stop. All ranks call this together, and get the same answer."""
    return any(world.gather(signalled() or _stop_file() is not None))


def stop_before_training(world: "World") -> None:
    """Raise Stopped on every rank if a stop has already been requested. All ranks call this together."""
    if stop_requested(world):
        cause = f"{path} exists ({STOP_FILE})" if (path := _stop_file()) else "a stop was requested"
        raise Stopped(f"Stopped before training, because {cause}. There was nothing new to save.")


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
            with suppress(OSError):  # the Ctrl-C may have ended the reader of our stderr
                os.write(2, b"\nSaving and stopping after this step. Ctrl-C again ends the run now, without saving.\n")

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


def _record_signal(number: int, frame: object) -> None:
    _received.add(number)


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
