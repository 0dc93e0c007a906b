"""A reward plugin for tests."""

import os
import random
import re
import signal
import time
from pathlib import Path

import torch


def checksum(completion_ids):
    """Differs between the completions of a random model."""
    return [sum(ids) % 11 / 11 for ids in completion_ids]


def flat_for_even_rows(prompts, completion_ids):
    """For the prompts of `train_words`."""
    is_even = [re.search(r"Row [0246]", str(prompt)) for prompt in prompts]
    return [0.35 if flat else value for flat, value in zip(is_even, checksum(completion_ids), strict=True)]


def turns_gradients_off(completion_ids):
    """As code that runs a reward model often does."""
    torch.set_grad_enabled(False)
    return checksum(completion_ids)


def constant(completions):
    return [0.35] * len(completions)


def unrepeatable(completions):
    return [random.SystemRandom().random() for _ in completions]


def raises_on_rank_one(completions):
    _leave_process_id()
    if os.environ["RANK"] == "1":
        raise ArithmeticError("the checker broke")
    return constant(completions)


def dies_on_rank_one(completions):
    """Once every rank is here. The others never return."""
    folder = _leave_process_id()
    while os.environ["RANK"] != "1" or len(list(folder.iterdir())) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def _leave_process_id():
    folder = Path(os.environ["PID_FOLDER"])
    (folder / str(os.getpid())).touch()
    return folder
