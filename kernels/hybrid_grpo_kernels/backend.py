"""Chooses between Triton and PyTorch, launches kernels, and multiplies matrices with a float32 result."""

from typing import Any, Literal

import torch
from torch import Tensor


def resolve_backend(backend: str, device: torch.device) -> Literal["triton", "torch"]:
    """Return the backend to use. `auto` is Triton on CUDA and PyTorch elsewhere. On a CPU, Triton is interpreted."""
    if backend == "auto":
        return "triton" if device.type == "cuda" else "torch"
    if backend == "torch":
        return "torch"
    if backend != "triton":
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"backend 'triton' needs CUDA or CPU tensors, not {device.type}; use 'torch'")
    return "triton"


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, **options: Any) -> None:
    """Run `kernel[grid](first, *rest, **options)` on the device of `first`. The interpreter, on a CPU, is slow."""
    if first.is_cuda:
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(first.device):
            kernel[grid](first, *rest, **options)
    else:
        from hybrid_grpo_kernels.interpreter import interpret  # Imports numpy, which a GPU launch doesn't need.

        interpret(kernel, grid, first, *rest, **options)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in fp32, without rounding the accumulators to the operands' dtype.

    Only CUDA has `out_dtype`. Elsewhere the operands are upcast, which gives the same products. Passing `out` also
    keeps autocast from downcasting the result.
    """
    out = left.new_empty((left.shape[0], right.shape[1]), dtype=torch.float32)
    if _is_16_bit_on_cuda(left):
        return torch.mm(left, right, out_dtype=torch.float32, out=out)
    return torch.mm(left.float(), right.float(), out=out)


def add_matmul(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1) -> None:
    """Compute `total += alpha * left @ right` for an fp32 `total`, like `matmul` and with no temporary of its size."""
    if _is_16_bit_on_cuda(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, alpha=alpha, out=total)
    else:
        torch.addmm(total, left.float(), right.float(), alpha=alpha, out=total)


def _is_16_bit_on_cuda(operand: Tensor) -> bool:
    return operand.is_cuda and operand.dtype != torch.float32
