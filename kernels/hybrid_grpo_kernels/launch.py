"""Runs a Triton kernel where its tensors are: compiled on a GPU, interpreted on a CPU."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, **options: Any) -> None:
    """`kernel[grid](first, *rest, **options)` on the device of `first`."""
    if first.is_cuda:
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(first.device):
            kernel[grid](first, *rest, **options)
    else:
        from hybrid_grpo_kernels.interpreter import interpret  # Imports numpy, which a GPU launch doesn't need.

        interpret(kernel, grid, first, *rest, **options)
