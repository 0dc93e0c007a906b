"""A reward plugin for tests."""

import os
import random
import signal
import time
from pathlib import Path

import torch


def checksum(completion_ids):
    """Differs between the completions of a random model."""
    return [sum(ids) % 11 / 11 for ids in completion_ids]


def turns_gradients_off(completion_ids):
    """As code that runs a reward model often does."""
    torch.set_grad_enabled(False)
    return checksum(completion_ids)


def constant(completions):
    return [0.35] * len(completions)


def unrepeatable(completions):
    return [random.SystemRandom().random() for _ in completions]


def raises_on_rank_one(completions):
    _stall_other_ranks()
    raise ArithmeticError("the checker broke")


def dies_on_rank_one(completions):
    _stall_other_ranks()
    os.kill(os.getpid(), signal.SIGKILL)


def _stall_other_ranks():
    """Each rank leaves its process id in PID_FOLDER. Only rank 1 returns, once all have."""
    folder = Path(os.environ["PID_FOLDER"])
    (folder / str(os.getpid())).touch()
    while os.environ["RANK"] != "1" or len(list(folder.iterdir())) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.05)
