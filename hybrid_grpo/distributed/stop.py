"""Requests to save and stop: SIGTERM, SIGUSR1, a first Ctrl-C, or a stop file. Loads at once: it imports no torch."""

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
_displaced: dict[signal.Signals, Any] = {}  # the handlers to put back


def stop_requested(world: "World") -> bool:
    """Whether any rank has been asked to stop. All ranks call this together, and get the same answer."""
    return any(world.gather(signalled() or _stop_file() is not None))


def stop_before_training(world: "World") -> None:
    """Raise Stopped on every rank if a request has come already. All ranks call this together."""
    if stop_requested(world):
        cause = f"{path} exists ({STOP_FILE})" if (path := _stop_file()) else "a stop was requested"
        raise Stopped(f"Stopped before training, because {cause}. There was nothing new to save.")


def signalled() -> bool:
    return bool(_received)


def is_listening() -> bool:
    return signal.SIGTERM in _displaced


def listening() -> AbstractContextManager[None]:
    """Within the block, SIGTERM and SIGUSR1 are requests to stop. Only for work that calls `stop_requested`."""
    return _handling(dict.fromkeys(STOP_SIGNALS, _note))


def interruptible(*fatal: signal.Signals) -> AbstractContextManager[None]:
    """If listening, the first Ctrl-C in the block is a request too, and gives `fatal` their usual effect again."""

    def interrupted(number: int, frame: object) -> None:
        _received.add(number)
        for other in fatal:
            signal.signal(other, _displaced[other])
        if os.environ.get("RANK", "0") == "0":
            with suppress(OSError):  # a pipe's reader has had the Ctrl-C too
                os.write(2, b"\nSaving and stopping after this step. Ctrl-C again ends the run now, without saving.\n")

    in_background = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    return _handling({signal.SIGINT: interrupted} if is_listening() and not in_background else {})


@contextmanager
def held_back() -> Iterator[None]:
    """A process started within the block gets no request until it calls `set_rank_handlers`, and loses none."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def set_rank_handlers(listen: bool) -> None:
    """For good, in a rank of our own launcher. Ctrl-C reaches the launcher too, which decides what it means."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for number in STOP_SIGNALS if listen else ():
        signal.signal(number, _note)
        _displaced[number] = signal.SIG_DFL
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [*STOP_SIGNALS, signal.SIGINT])


@contextmanager
def _handling(handlers: dict[signal.Signals, Any]) -> Iterator[None]:
    """Blocks nest, and the outermost puts the earlier handlers back."""
    on_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
    ours = [number for number in handlers if on_main_thread and number not in _displaced]
    for number in ours:
        _displaced[number] = signal.signal(number, handlers[number]) or signal.SIG_DFL
    try:
        yield
    finally:
        _put_back(ours)


def _note(number: int, frame: object) -> None:
    _received.add(number)


def _stop_file() -> Path | None:
    name = os.environ.get(STOP_FILE)
    return Path(name) if name and Path(name).exists() else None


def _put_back(numbers: list[signal.Signals]) -> None:
    for number in _displaced.keys() & numbers:
        signal.signal(number, _displaced.pop(number))
    if not _displaced:
        _received.clear()


# A pool of forked workers is ended with SIGTERM, and would wait for ever on workers that only took note of it.
os.register_at_fork(after_in_child=lambda: _put_back(list(_displaced)))
