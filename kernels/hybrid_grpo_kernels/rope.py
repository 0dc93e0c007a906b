"""Rotary position embedding in one kernel per direction. Megatron's takes eleven, and a cosine in every layer."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid_grpo_kernels.backend import launch, resolve_backend

HEADS = 16  # per program


def rotate(heads: Tensor, cos_sin: Tensor, backend: str = "auto") -> Tensor:
    """Rotate each pair (i, i + d / 2) of `heads` [tokens, heads, d]. `cos_sin` is [tokens, cos | sin], in float32."""
    return _Rotate.apply(heads, cos_sin.contiguous(), resolve_backend(backend, heads.device))


@triton.jit
def rotary_kernel(
    heads: tl.tensor,
    cos_sin: tl.tensor,
    rotated: tl.tensor,
    token_stride: int,
    head_stride: int,
    count: int,
    half: int,
    direction: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    pair = tl.arange(0, HALF)[None, :]
    cos = tl.load(cos_sin + token * 2 * half + pair, mask=pair < half, other=0.0)
    sin = tl.load(cos_sin + token * 2 * half + half + pair, mask=pair < half, other=0.0) * direction
    inside = (head < count) & (pair < half)
    source = heads + token * token_stride + head.to(tl.int64) * head_stride + pair
    first = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    second = tl.load(source + half, mask=inside, other=0.0).to(tl.float32)
    target = rotated + (token * count + head) * 2 * half + pair
    tl.store(target, first * cos - second * sin, mask=inside)
    tl.store(target + half, second * cos + first * sin, mask=inside)


def _apply_rope(heads: Tensor, cos_sin: Tensor, direction: float, backend: str) -> Tensor:
    rotated, (tokens, count, width) = heads.new_empty(heads.shape), heads.shape
    if backend == "triton":
        heads = heads if heads.stride(2) == 1 else heads.contiguous()
        sizes = (*heads.stride()[:2], count, width // 2)
        blocks = {"HEADS": HEADS, "HALF": triton.next_power_of_2(width // 2)}
        launch(rotary_kernel, (tokens, triton.cdiv(count, HEADS)), heads, cos_sin, rotated, *sizes, direction, **blocks)
        return rotated
    (first, second), (cos, sin), halves = (x.chunk(2, dim=-1) for x in (heads, cos_sin[:, None], rotated))
    torch.mul(first, cos, out=halves[0]).addcmul_(second, sin, value=-direction)
    torch.mul(second, cos, out=halves[1]).addcmul_(first, sin, value=direction)
    return rotated


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos_sin: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(cos_sin)
        ctx.backend = backend
        return _apply_rope(heads, cos_sin, 1.0, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _apply_rope(grad, ctx.saved_tensors[0], -1.0, ctx.backend), None, None
