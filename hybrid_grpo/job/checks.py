"""The checks that training and `hybrid-grpo eval` share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.data.stored import Stored
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.rewards.reward import RewardContext
from hybrid_grpo.rewards.scorer import Scorer
from hybrid_grpo.rollout.episodes.rules import scheduler_class
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.node import started_by_launcher
from hybrid_grpo.runtime.records import Prompt
from hybrid_grpo.runtime.world import gpu_count


def check_gpus(local_ranks: int) -> None:
    """Ranks that a launcher started may each see only their own GPU, and are checked when they meet."""
    if 0 < (gpus := gpu_count()) < local_ranks and not started_by_launcher():
        raise UserError(
            f"This node would run {local_ranks} processes on {gpus} visible GPUs. "
            f"Set NPROC_PER_NODE to {gpus}, or widen CUDA_VISIBLE_DEVICES."
        )


def check_token_ids(prompts: Stored[Prompt], source: ModelSource) -> None:
    vocab = source.architecture.dims.vocab
    if prompt := next(iter(prompts.select(prompts.top_ids >= vocab)), None):
        raise UserError(
            f"--model: the tokenizer gives id {max(prompt.ids)} for {prompt.where}, but the "
            f"model has {vocab} embeddings. Use the model's own tokenizer, or resize its embeddings."
        )


def check_rewards(
    settings: RewardSettings,
    flags: Mapping[str, Any],
    prompts: Stored[Prompt],
    given: RewardContext | None = None,
    *,
    dry_run: bool,
) -> list[str]:
    """Returns notices only to a dry run: otherwise each rank loads the rewards again, and they are shown then."""
    if gpu_count() and settings.external_plugins and not dry_run:  # a plugin may load a model, and take a GPU here
        return []
    with Scorer(settings, replace(given or RewardContext(), flags=flags, columns=prompts.columns)) as scorer:
        notices = scorer.check(prompts)
    if name := flags.get("multi_turn_scheduler"):
        scheduler_class(name)
    return notices if dry_run else []
