"""What changes from step to step: the learning rate, and the share of CHORD's supervised term."""

from collections.abc import Callable
from math import ceil, cos, pi

import torch
from transformers import get_scheduler

from hybrid_grpo.config.algorithm import LossSettings, OptimizerSettings


def learning_rates(settings: OptimizerSettings, steps: int) -> Callable[[int], float]:
    """By step, from 1. transformers' own schedules, read off an optimizer that has nothing to train."""
    assert settings.learning_rate is not None
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=settings.learning_rate)
    warmup = settings.warmup_steps or ceil(steps * settings.warmup_ratio)
    scheduler = get_scheduler(settings.lr_scheduler_type, optimizer, warmup, steps)
    return lambda step: settings.learning_rate * scheduler.lr_lambdas[0](step - 1)


def chord_mu(settings: LossSettings, done: int) -> float:
    """The supervised term's share of the loss after `done` optimizer steps."""
    peak, valley = settings.chord_mu_peak, settings.chord_mu_valley
    warmup, decay = settings.chord_mu_warmup_steps, settings.chord_mu_decay_steps
    if done < warmup:
        return peak * done / warmup
    if done >= warmup + decay:
        return valley
    return valley + (peak - valley) * (1 + cos(pi * (done - warmup) / decay)) / 2
