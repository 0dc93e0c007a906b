"""Shields the trainer from the process-wide settings that vLLM changes as it starts."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def process_state_kept(device: torch.device) -> Iterator[None]:
    """Restores the global random generators, the thread count and the precision of float32 products."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else [], device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)
