"""What this process tells the watchdog: that work is getting done, and which. Without a watchdog, nobody listens."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_latest = time.monotonic()
_place = "start-up"
_is_paused = False
_listeners: list[Callable[[str], object]] = []


def advance() -> None:
    """Call, from any thread, when a piece of work is done: an engine step, a micro-batch, a score. Never to poll."""
    global _latest
    _latest = time.monotonic()


def latest() -> float:
    """When this process last advanced, on the monotonic clock."""
    return time.monotonic() if _is_paused else _latest


@contextmanager
def paused() -> Iterator[None]:
    """The block counts as progress throughout. For a library's download, which reports none and has its own limits."""
    global _is_paused
    _is_paused = True
    try:
        yield
    finally:
        advance()
        _is_paused = False


def place() -> str:
    return _place


@contextmanager
def phase(name: str, step: int | None = None) -> Iterator[None]:
    """For the thread that runs the loop. Entering and leaving count as progress."""
    outer = _place
    _move(f'the phase "{name}"' + ("" if step is None else f" of step {step}"))
    try:
        yield
    finally:
        _move(outer)


@contextmanager
def following(listener: Callable[[str], object]) -> Iterator[None]:
    """Within the block, `listener` gets each new place, on the thread that moves there."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _move(there: str) -> None:
    global _place
    _place = there
    advance()
    for listener in _listeners:
        listener(there)
