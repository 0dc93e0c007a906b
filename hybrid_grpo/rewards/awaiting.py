"""Runs plugins' async code on one event loop per process: a plugin's client is bound to the loop that first used it."""

import os
import threading
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any


def begin(awaitable: Awaitable[Any]) -> Callable[[], Any]:
    """Returns a function that waits for the result."""
    import asyncio  # most workers never need it

    async def guarded() -> Any:
        try:
            return await awaitable
        except SystemExit as error:  # it would end the loop, and leave every caller waiting
            raise RuntimeError("the function called exit()") from error

    return asyncio.run_coroutine_threadsafe(guarded(), event_loop()).result


def event_loop() -> Any:
    return _loop(os.getpid())


@cache
def _loop(pid: int) -> Any:
    """By process id, since a fork has the loop but not its thread."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async rewards", daemon=True).start()
    return loop
