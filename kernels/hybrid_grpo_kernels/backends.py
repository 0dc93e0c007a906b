"""The choice between the Triton kernels and their PyTorch equivalents."""

from typing import Literal

import torch


def resolve_backend(backend: str, device: torch.device) -> Literal["triton", "torch"]:
    """`auto` is Triton on CUDA and PyTorch elsewhere. `triton` on a CPU is interpreted: right, but slow."""
    if backend == "auto":
        return "triton" if device.type == "cuda" else "torch"
    if backend == "torch":
        return "torch"
    if backend != "triton":
        raise ValueError(f"backend must be 'auto', 'triton' or 'torch', not {backend!r}")
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"backend 'triton' needs CUDA or CPU tensors, not {device.type}; use 'torch'")
    return "triton"
