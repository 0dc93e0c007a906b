"""The learning rate of each step."""

from math import ceil

import torch
from transformers import get_scheduler

from hybrid_grpo.config.algorithm import OptimizerSettings


def learning_rates(settings: OptimizerSettings, steps: int) -> list[float]:
    """transformers' own schedules, read off an optimizer that has nothing to train."""
    assert settings.learning_rate is not None
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=settings.learning_rate)
    scheduler = get_scheduler(settings.lr_scheduler_type, optimizer, ceil(steps * settings.warmup_ratio), steps)
    return [settings.learning_rate * scheduler.lr_lambdas[0](done) for done in range(steps)]
