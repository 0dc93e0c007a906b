"""Prepares a command's job, and runs it on every rank."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from hybrid_grpo.runtime.node import Node, started_by_launcher

if TYPE_CHECKING:
    from hybrid_grpo.runtime.world import World


class Prepared(Protocol):
    @property
    def summary(self) -> str: ...


def launch[F, J: Prepared](
    parse: Callable[[], F],
    prepare: Callable[[F, int, int], J],
    preload: Callable[[J], object],
    work: Callable[["World", J], object],
) -> None:
    """`prepare` takes the flags, the job's ranks and this node's. `preload` imports what `work` will."""
    if started_by_launcher():
        from hybrid_grpo.runtime.ranks import run_as_rank

        def prepare_and_work(world: "World") -> None:
            with world.agreeing():  # only once the ranks have met can one of them show a mistake for all
                job = prepare(parse(), world.size, world.local_size)
            if world.is_main:
                print(job.summary, file=sys.stderr)
            work(world, job)

        run_as_rank(prepare_and_work)
        return
    flags, node = parse(), Node.from_environment(os.environ)

    from hybrid_grpo.runtime.ranks import one_thread_until_fork, ranks_are_forked, start_ranks

    one_thread_until_fork()
    job = prepare(flags, node.world_size, node.ranks)
    if node.index == 0:
        print(job.summary, file=sys.stderr)
    if ranks_are_forked():  # the slow imports once, for all of them
        preload(job)
    start_ranks(node, work, job)
