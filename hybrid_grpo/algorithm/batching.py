"""Batch arithmetic. None of it depends on the layout."""

from collections.abc import Sequence
from math import ceil

from hybrid_grpo.config.algorithm import BatchSettings


def requested_batch_size(settings: BatchSettings, processes: int) -> int:
    per_process = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
    return settings.global_batch_size or per_process * processes


def prompts_per_step(settings: BatchSettings, processes: int) -> int:
    """The batch is rounded up to whole groups."""
    return ceil(requested_batch_size(settings, processes) / settings.num_generations)


def total_steps(settings: BatchSettings, processes: int, prompts: int) -> int:
    return settings.max_steps or ceil(prompts * settings.num_train_epochs / prompts_per_step(settings, processes))


def share[T](items: Sequence[T], index: int, count: int) -> Sequence[T]:
    """One of `count` consecutive parts whose lengths differ by at most one."""
    return items[ceil(len(items) * index / count) : ceil(len(items) * (index + 1) / count)]
