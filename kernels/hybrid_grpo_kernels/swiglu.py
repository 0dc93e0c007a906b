"""silu(gate) * up in one kernel per direction, saving only its input. Eager PyTorch moves 2.5 times the bytes."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hybrid_grpo_kernels.backend import launch, resolve_backend

BLOCK = 1024  # columns


def swiglu(gate_up: Tensor, backend: str = "auto") -> Tensor:
    """Return silu(gate) * up: [..., gate | up] -> [..., inner]."""
    return _SwiGLU.apply(gate_up.contiguous(), resolve_backend(backend, gate_up.device))


@triton.jit
def swiglu_kernel(
    gate_up: tl.tensor, output_grad: tl.tensor, result: tl.tensor, inner: int, BLOCK: tl.constexpr
) -> None:
    """Write the output to `result` or, given an `output_grad`, the input's gradient."""
    row = tl.program_id(0).to(tl.int64) * inner
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < inner
    gate = tl.load(gate_up + 2 * row + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * row + inner + columns, mask=inside, other=0.0).to(tl.float32)
    sigmoid = 1.0 / (1.0 + tl.exp(-gate))
    if output_grad is None:
        tl.store(result + row + columns, gate * sigmoid * up, mask=inside)
    else:
        grad = tl.load(output_grad + row + columns, mask=inside, other=0.0).to(tl.float32) * sigmoid
        tl.store(result + 2 * row + columns, grad * up * (1.0 + gate * (1.0 - sigmoid)), mask=inside)
        tl.store(result + 2 * row + inner + columns, grad * gate, mask=inside)


def _launch(gate_up: Tensor, output_grad: Tensor | None, result: Tensor) -> Tensor:
    inner = gate_up.shape[-1] // 2
    grid = (gate_up.numel() // (2 * inner), triton.cdiv(inner, BLOCK))
    launch(swiglu_kernel, grid, gate_up, output_grad, result, inner, BLOCK=BLOCK)
    return result


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.backend = backend
        gate, up = gate_up.chunk(2, dim=-1)
        return _launch(gate_up, None, gate.new_empty(gate.shape)) if backend == "triton" else F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, None]:
        (gate_up,) = ctx.saved_tensors
        grad = torch.empty_like(gate_up)
        if ctx.backend == "triton":
            return _launch(gate_up, output_grad.contiguous(), grad), None
        # With no temporary, so that both backends take the same memory.
        (gate, up), (gate_grad, up_grad) = gate_up.chunk(2, dim=-1), grad.chunk(2, dim=-1)
        torch.ops.aten.silu_backward(torch.mul(output_grad, up, out=up_grad), gate, grad_input=gate_grad)
        torch.ops.aten.silu(gate, out=up_grad).mul_(output_grad)
        return grad, None
