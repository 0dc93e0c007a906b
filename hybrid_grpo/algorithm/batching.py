"""Batch arithmetic. None of it depends on the layout."""

from math import ceil

from hybrid_grpo.config.algorithm import BatchSettings


def requested_batch_size(settings: BatchSettings, processes: int) -> int:
    per_process = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
    return settings.global_batch_size or per_process * processes


def prompts_per_step(settings: BatchSettings, processes: int) -> int:
    """The batch is rounded up to whole groups."""
    return ceil(requested_batch_size(settings, processes) / settings.num_generations)


def batches_per_generation(settings: BatchSettings, processes: int) -> int:
    """What is sampled at once is rounded up to whole batches."""
    if settings.generation_batch_size:
        return ceil(settings.generation_batch_size / (prompts_per_step(settings, processes) * settings.num_generations))
    return ceil((settings.steps_per_generation or 1) / settings.gradient_accumulation_steps)


def prompts_per_generation(settings: BatchSettings, processes: int) -> int:
    return prompts_per_step(settings, processes) * batches_per_generation(settings, processes)


def demonstrations_per_step(settings: BatchSettings, processes: int) -> int:
    per_process = (settings.chord_sft_per_device_train_batch_size or 0) * settings.gradient_accumulation_steps
    return settings.chord_sft_global_batch_size or per_process * processes or prompts_per_step(settings, processes)


def total_steps(settings: BatchSettings, processes: int, prompts: int) -> int:
    """Epochs are rounded up to whole generations."""
    generations = ceil(prompts * settings.num_train_epochs / prompts_per_generation(settings, processes))
    return settings.max_steps or generations * batches_per_generation(settings, processes) * settings.num_iterations
