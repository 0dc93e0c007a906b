"""`hybrid-grpo train`: check the job, then run it on every rank."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from hybrid_grpo.config.flags import parse_flags
from hybrid_grpo.runtime.node import Node, started_by_launcher

if TYPE_CHECKING:
    from hybrid_grpo.job import Job
    from hybrid_grpo.runtime.world import World

PROGRAM = "hybrid-grpo train"


def run(words: Sequence[str]) -> None:
    if started_by_launcher():
        from hybrid_grpo.runtime.ranks import run_as_rank

        run_as_rank(_prepare_and_train, words)
        return
    settings, node = parse_flags(PROGRAM, words), Node.from_environment(os.environ)

    from hybrid_grpo.runtime.ranks import one_thread_until_fork, ranks_are_forked, start_ranks

    one_thread_until_fork()
    from hybrid_grpo.job import prepare

    job = prepare(settings, node.world_size, node.ranks)
    if node.index == 0:
        print(job.summary, file=sys.stderr)
    if ranks_are_forked():  # the slow imports once, for all of them
        import_module("hybrid_grpo.trainer")
        from hybrid_grpo.colocation import sampler_class

        sampler_class(bool(job.settings.sampler.use_vllm))
    start_ranks(node, _train, job)


def _prepare_and_train(world: "World", words: Sequence[str]) -> None:
    from hybrid_grpo.job import prepare

    with world.agreeing():
        job = prepare(parse_flags(PROGRAM, words), world.size, world.local_size)
    if world.is_main:
        print(job.summary, file=sys.stderr)
    _train(world, job)


def _train(world: "World", job: "Job") -> None:
    from hybrid_grpo.trainer import train

    train(world, job)
