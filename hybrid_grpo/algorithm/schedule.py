"""Batch sizes, the number of steps, and the schedules of the learning rate and of CHORD's weight."""

from collections.abc import Callable
from math import ceil, cos, pi

import torch
from transformers import get_scheduler

from hybrid_grpo.config.algorithm import BatchSettings, LossSettings, Strategy
from hybrid_grpo.config.resolved import ResolvedOptimizer


def requested_batch_size(settings: BatchSettings, processes: int) -> int:
    per_process = settings.per_device_train_batch_size * settings.gradient_accumulation_steps
    return settings.global_batch_size or per_process * processes


def prompts_per_step(settings: BatchSettings, processes: int) -> int:
    """Return the prompts in one optimizer step. The batch size is rounded up to whole groups."""
    return ceil(requested_batch_size(settings, processes) / settings.num_generations)


def batches_per_generation(settings: BatchSettings, processes: int) -> int:
    """Return the number of training batches that are sampled at once, rounded up."""
    if settings.generation_batch_size:
        return ceil(settings.generation_batch_size / (prompts_per_step(settings, processes) * settings.num_generations))
    return ceil((settings.steps_per_generation or 1) / settings.gradient_accumulation_steps)


def prompts_per_generation(settings: BatchSettings, processes: int) -> int:
    return prompts_per_step(settings, processes) * batches_per_generation(settings, processes)


def optimizer_steps_per_generation(settings: BatchSettings, processes: int) -> int:
    return batches_per_generation(settings, processes) * settings.num_iterations


def groups_in_flight(settings: BatchSettings, processes: int) -> int:
    """Return the most unfinished groups that the sampler holds in training, over all of its replicas."""
    return (2 if settings.partial_rollouts else 1) * prompts_per_generation(settings, processes)


def sft_examples_per_step(settings: BatchSettings, processes: int) -> int:
    per_process = (settings.chord_sft_per_device_train_batch_size or 0) * settings.gradient_accumulation_steps
    return settings.chord_sft_global_batch_size or per_process * processes or prompts_per_step(settings, processes)


def total_steps(settings: BatchSettings, processes: int, prompts: int) -> int:
    """Return the run's optimizer steps. Epochs are rounded up to whole generation batches."""
    generations = ceil(prompts * settings.num_train_epochs / prompts_per_generation(settings, processes))
    return settings.max_steps or generations * optimizer_steps_per_generation(settings, processes)


def interval_steps(interval: float, strategy: Strategy | None, epoch_steps: int, steps: int) -> int:
    """Return the steps between two saves, evaluations or log lines. A share of the run is rounded up."""
    if strategy in ("epoch", "no"):
        return epoch_steps if strategy == "epoch" else steps
    return ceil(interval * steps if interval < 1 else interval)


def learning_rates(settings: ResolvedOptimizer, steps: int) -> Callable[[int], float]:
    """Return the learning rate as a function of the step, from 1. Uses transformers' schedules on a dummy optimizer."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=settings.learning_rate)
    warmup = settings.warmup_steps or ceil(steps * settings.warmup_ratio)
    minimum = {"min_lr_rate": settings.min_lr_rate or (settings.min_lr or 0) / (settings.learning_rate or 1)}
    options = minimum if settings.lr_scheduler_type == "cosine_with_min_lr" else {}
    scheduler = get_scheduler(settings.lr_scheduler_type, optimizer, warmup, steps, options)
    return lambda step: settings.learning_rate * scheduler.lr_lambdas[0](step - 1)


def chord_mu(settings: LossSettings, done: int) -> float:
    """Return the supervised term's share of the loss after `done` optimizer steps."""
    peak, valley = settings.chord_mu_peak, settings.chord_mu_valley
    warmup, decay = settings.chord_mu_warmup_steps, settings.chord_mu_decay_steps
    if done < warmup:
        return peak * done / warmup
    if done >= warmup + decay:
        return valley
    return valley + (peak - valley) * (1 + cos(pi * (done - warmup) / decay)) / 2
