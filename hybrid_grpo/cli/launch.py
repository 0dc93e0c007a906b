"""Prepares a command's job, and runs it on every rank."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from hybrid_grpo.config.flags import Command
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.distributed.imports import importing
from hybrid_grpo.distributed.node import Node, started_by_launcher
from hybrid_grpo.errors import UserError

if TYPE_CHECKING:
    from hybrid_grpo.distributed.world import World


class Prepared(Protocol):
    """A job that has been checked and is ready to run."""

    @property
    def summary(self) -> str: ...


def parse_on_every_rank[T: SettingsGroup](command: Command[T], words: Sequence[str]) -> T:
    """Parse the flags. Under torchrun or srun, ranks that find a mistake connect first, so that only one prints it."""
    try:
        return command.parse(words)
    except UserError as error:
        if started_by_launcher():
            from hybrid_grpo.distributed.launch import run_as_rank

            run_as_rank(_raise_together, error)
        raise


def launch[F, J: Prepared](
    flags: F,
    prepare: Callable[[F, int, int], J],
    preload: Callable[[J], object],
    work: Callable[["World", J], object],
) -> None:
    """Prepare the job once per node, print its summary, and call `work(world, job)` on every rank.

    `prepare` takes the flags, the world size and the ranks per node. `preload` imports what `work` will need.
    """
    if not sys.stderr.isatty():  # huggingface_hub reads this on import, and transformers follows it
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if started_by_launcher():
        with importing():
            from hybrid_grpo.distributed.launch import once_per_node, run_as_rank

        def prepare_and_work(world: "World") -> None:
            job = once_per_node(world, lambda: prepare(flags, world.size, world.local_size))
            if world.is_main:
                print(job.summary, file=sys.stderr)
            work(world, job)

        run_as_rank(prepare_and_work)
        return
    node = Node.from_environment(os.environ)

    with importing():
        from hybrid_grpo.distributed.launch import one_thread_until_fork, ranks_are_forked, start_ranks

    one_thread_until_fork()
    job = prepare(flags, node.world_size, node.ranks)
    if node.index == 0:
        print(job.summary, file=sys.stderr)
    if ranks_are_forked():  # do the slow imports once, for all ranks
        preload(job)
    start_ranks(node, work, job)


def _raise_together(world: "World", error: UserError) -> None:
    with world.sync_errors():
        raise error
