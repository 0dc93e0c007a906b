"""Makes the script's own process a rank, since its functions and objects can't be sent to another."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from signal import SIGINT
from tempfile import TemporaryDirectory

import torch

from hybrid_grpo.runtime import stop
from hybrid_grpo.runtime.environment import prepare_rank
from hybrid_grpo.runtime.errors import Stopped, UserError, show_error
from hybrid_grpo.runtime.launched_rank import run_as_rank
from hybrid_grpo.runtime.node import Node, started_by_launcher
from hybrid_grpo.runtime.world import World

ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
ACCELERATE_PLUGINS = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM")


def run_here(work: Callable[[World], object]) -> None:
    """Alone, errors reach the caller. Under a launcher they end the process, so that no rank waits for another."""
    with stop.listening():
        if started_by_launcher():
            run_as_rank(work)
            return
        try:
            with stop.interruptible(SIGINT), _alone() as world:
                work(world)
        except Stopped as stopped:
            raise SystemExit(show_error(stopped)) from None


def launcher_notices() -> list[str]:
    used = [name for name in ACCELERATE_PLUGINS if os.environ.get(name, "").lower() == "true"]
    used += ["mixed_precision"] * (os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no")
    return [f"accelerate's {name} has no effect: it only starts the ranks, and GRPOConfig decides." for name in used]


@contextmanager
def _alone() -> Iterator[World]:
    if (ranks := Node.from_environment(os.environ).world_size) > 1:
        raise UserError(
            f"NPROC_PER_NODE and NNODES ask for {ranks} ranks, and a script can't start copies of itself. "
            "Run it with torchrun or accelerate launch."
        )
    earlier, threads = {name: os.environ[name] for name in ALONE if name in os.environ}, torch.get_num_threads()
    os.environ.update(ALONE)
    try:
        prepare_rank()
        with TemporaryDirectory(prefix="hybrid-grpo-") as scratch:
            world = World.join(f"file://{scratch}/rendezvous")
            try:
                yield world
            finally:
                world.leave()
    finally:
        for name in ALONE:
            del os.environ[name]
        os.environ.update(earlier)
        torch.set_num_threads(threads)
