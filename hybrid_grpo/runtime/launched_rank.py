"""Runs as one of the ranks that torchrun or srun started, and ends with the others as soon as one fails."""

import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from hybrid_grpo.runtime import srun, stop
from hybrid_grpo.runtime.environment import prepare_rank
from hybrid_grpo.runtime.errors import AgreedError, RankFailure, Stopped, UserError, exit_status, show_error
from hybrid_grpo.runtime.lifeline import Lifeline
from hybrid_grpo.runtime.node import has_rank_variables
from hybrid_grpo.runtime.rank_process import call_unless_stopped, exit_now, rank_traceback
from hybrid_grpo.runtime.world import World

STATUS_FILE = "HYBRID_GRPO_STATUS_FILE"


def run_as_rank(function: Callable[..., object], *args: object) -> None:
    """Call `function(world, *args)` in a rank that torchrun or srun started. Returns only if all ranks succeed."""
    # torchrun passes a second Ctrl-C on as SIGTERM.
    with stop.interruptible(signal.SIGINT, signal.SIGTERM):
        is_task = not has_rank_variables()
        if is_task:
            os.environ.update(srun.rank_variables(os.environ))
        prepare_rank()
        try:
            world = World.join()
        except UserError as error:
            _record_status(exit_status(error))
            raise
        lifeline = Lifeline(world, _name_lost_rank if world.is_main else lambda rank: exit_now(1))
        try:
            with world.agreeing():
                if is_task:
                    srun.check_placement(os.environ)
            world.check_devices()
            call_unless_stopped(function, world, args)
        except (AgreedError, Stopped) as error:
            _end_together(world, lifeline, error)
        except Exception as error:
            time.sleep(0.5)  # if another rank's death is the cause, the lifeline ends this one first
            failure = error if isinstance(error, UserError) else RankFailure(rank_traceback(world.rank))
            _record_status(exit_status(failure))
            exit_now(show_error(failure))
        lifeline.release()
        world.leave()


def _end_together(world: World, lifeline: Lifeline, error: AgreedError | Stopped) -> NoReturn:
    status = show_error(error) if world.is_main else exit_status(error)
    recorded = _record_status(status)
    lifeline.release()  # no rank leaves before the message is out
    exit_now(0 if recorded else status)  # at any other status, torchrun adds a traceback and srun an error per task


def _record_status(status: int) -> bool:
    """For a script around torchrun, which exits with 1 whatever its ranks did, or around srun, which kills some."""
    if status == 1 or not (name := os.environ.get(STATUS_FILE)):
        return False
    try:
        with Path(name).open("a") as file:
            file.write(f"{status}\n")
    except OSError:
        return False
    return True


def _name_lost_rank(rank: int) -> NoReturn:
    print(f"hybrid-grpo: rank {rank} is gone, so all ranks end.", file=sys.stderr)
    exit_now(1)
