"""`hybrid-grpo eval`: sample and score a dataset with models or checkpoints, without training."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hybrid_grpo.cli.launch import launch, parse_on_every_rank
from hybrid_grpo.config.commands import EvalFlags, EvalSettings
from hybrid_grpo.config.flags import Command
from hybrid_grpo.distributed.node import started_by_launcher
from hybrid_grpo.reporting.terminal import redirect_stdout_to_stderr

if TYPE_CHECKING:
    from hybrid_grpo.distributed.world import World
    from hybrid_grpo.job.evaluation import EvalJob

COMMAND = Command("eval", EvalFlags, "--model M [M ...] --val_dataset D --reward_funcs F [flags]")


def run(words: Sequence[str]) -> None:
    flags = parse_on_every_rank(COMMAND, words)
    are_adapters = any(Path(model, "adapter_config.json").expanduser().is_file() for model in flags.model)
    if are_adapters and not any(word.startswith("--adapters") for word in words):
        flags = flags.changed(adapters=None)  # a run's args.json names the adapter that its checkpoints started from
    remaining = flags.for_each_model()
    evaluate = partial(_evaluate, name_lines=len(remaining) > 1)
    launch(remaining, _prepare, _preload, evaluate)
    while remaining and not started_by_launcher():  # models that need another sampler, and so new ranks
        launch(remaining, _prepare, _preload, evaluate)


def _prepare(remaining: list[EvalSettings], world_size: int, local_ranks: int) -> "EvalJob":
    """Prepare a job for the first of the models, and remove those from the list."""
    with redirect_stdout_to_stderr():
        from hybrid_grpo.job.evaluation import prepare

        job = prepare(remaining[0], world_size, local_ranks, further=remaining[1:])
    del remaining[: len(job.models)]
    return job


def _preload(job: "EvalJob") -> None:
    with redirect_stdout_to_stderr():
        from hybrid_grpo.rollout.base import sampler_class

        sampler_class(job.settings.sampler)


def _evaluate(world: "World", job: "EvalJob", name_lines: bool) -> None:
    from hybrid_grpo.cli.eval_ranks import evaluate

    evaluate(world, job, name_lines)
