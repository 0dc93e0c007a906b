"""How a rank begins and ends, whichever launcher started it."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from hybrid_grpo.runtime import stop
from hybrid_grpo.runtime.world import World


def call_unless_stopped(function: Callable[..., object], world: World, args: tuple[object, ...]) -> None:
    if stop.is_listening():
        stop.stop_before_training(world)
    function(world, *args)


def rank_traceback(rank: int) -> str:
    return f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"


def exit_now(status: int) -> NoReturn:
    """End this rank without the usual clean-up, which can wait for ever on a collective that others have left."""
    with suppress(OSError):  # whoever read the output may be gone
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
