"""Records this process's progress and current phase, for the watchdog to read."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_latest = time.monotonic()
_place = "start-up"
_is_paused = False
_listeners: list[Callable[[str], object]] = []


def advance() -> None:
    """Record that work was done, such as an engine step or a score.

    This resets the watchdog, so a poll loop may call it only if the loop has its own timeout.
    """
    global _latest
    _latest = time.monotonic()


def latest() -> float:
    """Return when this process last advanced, on the monotonic clock."""
    return time.monotonic() if _is_paused else _latest


@contextmanager
def paused() -> Iterator[None]:
    """Count the whole block as progress. For a library's download, which reports none and has its own timeouts."""
    global _is_paused
    _is_paused = True
    try:
        yield
    finally:
        advance()
        _is_paused = False


def place() -> str:
    """Return a description of the current phase, for the watchdog's message."""
    return _place


@contextmanager
def phase(name: str, step: int | None = None) -> Iterator[None]:
    """Name the phase that the training thread is in. Entering and leaving count as progress."""
    outer = _place
    _set_place(f'the phase "{name}"' + ("" if step is None else f" of step {step}"))
    try:
        yield
    finally:
        _set_place(outer)


@contextmanager
def following(listener: Callable[[str], object]) -> Iterator[None]:
    """Call `listener` with each new place during the block, on the thread that changes the place."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def _set_place(new_place: str) -> None:
    global _place
    _place = new_place
    advance()
    for listener in _listeners:
        listener(new_place)
