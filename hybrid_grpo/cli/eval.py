"""`hybrid-grpo eval`: sample and score a dataset with a model or a checkpoint, without training."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hybrid_grpo.cli.launch import launch, parse_on_every_rank
from hybrid_grpo.config.commands import EvalSettings
from hybrid_grpo.config.flags import Command
from hybrid_grpo.reporting.terminal import redirect_stdout_to_stderr

if TYPE_CHECKING:
    from hybrid_grpo.distributed.world import World
    from hybrid_grpo.job.evaluation import EvalJob

COMMAND = Command("eval", EvalSettings, "--model M --val_dataset D --reward_funcs F [flags]")


def run(words: Sequence[str]) -> None:
    launch(parse_on_every_rank(COMMAND, words), _prepare, _preload, _evaluate)


def _prepare(settings: EvalSettings, world_size: int, local_ranks: int) -> "EvalJob":
    with redirect_stdout_to_stderr():
        from hybrid_grpo.job.evaluation import prepare

        return prepare(settings, world_size, local_ranks)


def _preload(job: "EvalJob") -> None:
    with redirect_stdout_to_stderr():
        from hybrid_grpo.rollout.base import sampler_class

        sampler_class(job.settings.sampler)


def _evaluate(world: "World", job: "EvalJob") -> None:
    from hybrid_grpo.evaluate import evaluate

    evaluate(world, job)
