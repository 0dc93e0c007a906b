"""What a mixture of experts does around its grouped matrix products. Each step is one kernel per direction.

A token has one row for each of its experts, and the rows are sorted by expert. `token_rows`, [tokens, k], lists each
token's rows, and names every row exactly once. No step uses atomics, or reads a value on the host.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hybrid_grpo_kernels.backend import launch, resolve_backend

BLOCK = 1024  # columns
ZEROING_PROGRAMS = 32  # for each matrix


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return `token_rows` for the tokens' experts `chosen`, [tokens, k], and where each expert's rows end (int32)."""
    expert_of_row, pairs = chosen.flatten().int().sort(stable=True)  # a radix sort's time goes with the keys' width
    token_rows = torch.empty_like(pairs).scatter_(0, pairs, torch.arange(len(pairs), device=pairs.device))
    every_expert = torch.arange(experts, dtype=torch.int32, device=pairs.device)
    return token_rows.view(chosen.shape), torch.searchsorted(expert_of_row, every_expert, right=True, out_int32=True)


def permute(tokens: Tensor, weights: Tensor, token_rows: Tensor, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Copy each token to its rows: [tokens, hidden] -> [rows, hidden], and its weights: [tokens, k] -> [rows]."""
    rows = _Permute.apply(tokens, token_rows, resolve_backend(backend, tokens.device))
    return rows, weights.new_empty(len(rows)).scatter_(0, token_rows.flatten(), weights.flatten())


def unpermute(rows: Tensor, token_rows: Tensor, backend: str = "auto") -> Tensor:
    """Sum each token's rows in float32, in a fixed order: [rows, hidden] -> [tokens, hidden]."""
    return _Unpermute.apply(rows, token_rows, resolve_backend(backend, rows.device))


def weighted_swiglu(gate_up: Tensor, weights: Tensor, backend: str = "auto") -> Tensor:
    """Return silu(gate) * up * weight, computed in float32: [rows, gate | up] and float32 [rows] -> [rows, inner]."""
    if resolve_backend(backend, gate_up.device) == "triton":
        return _WeightedSwiGLU.apply(gate_up.contiguous(), weights.contiguous())
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up * weights[:, None]).to(gate_up.dtype)


def zero_idle_experts(matrices: Tensor, ends: Tensor, backend: str = "auto") -> None:
    """Zero those of the contiguous `matrices`, [experts, ...], whose expert has no rows."""
    if resolve_backend(backend, matrices.device) == "triton":
        launch(zero_idle_kernel, (len(ends), ZEROING_PROGRAMS), matrices, ends, matrices[0].numel(), BLOCK=BLOCK)
    else:
        matrices.flatten(1).masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None], 0)


@triton.jit
def permute_kernel(
    tokens: tl.tensor, token_rows: tl.tensor, rows: tl.tensor, hidden: int, K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < hidden
    values = tl.load(tokens + token * hidden + columns, mask=inside)
    for choice in tl.static_range(K):
        tl.store(rows + tl.load(token_rows + token * K + choice) * hidden + columns, values, mask=inside)


@triton.jit
def unpermute_kernel(
    rows: tl.tensor, token_rows: tl.tensor, tokens: tl.tensor, hidden: int, K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < hidden
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(K):
        row = tl.load(token_rows + token * K + choice)
        total += tl.load(rows + row * hidden + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(tokens + token * hidden + columns, total, mask=inside)


@triton.jit
def weighted_swiglu_kernel(
    gate_up: tl.tensor,
    weights: tl.tensor,
    output_grad: tl.tensor,
    result: tl.tensor,
    weights_grad: tl.tensor,
    inner: int,
    BLOCK: tl.constexpr,
) -> None:
    """Write a row's output to `result` or, given an `output_grad`, the gradients of the row and of its weight."""
    row = tl.program_id(0).to(tl.int64)
    weight = tl.load(weights + row)
    weight_grad = tl.zeros([BLOCK], tl.float32)
    for start in range(0, inner, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < inner
        narrow, wide = row * inner + columns, 2 * row * inner + columns
        gate = tl.load(gate_up + wide, mask=inside, other=0.0).to(tl.float32)
        up = tl.load(gate_up + wide + inner, mask=inside, other=0.0).to(tl.float32)
        sigmoid = 1.0 / (1.0 + tl.exp(-gate))
        if output_grad is None:
            tl.store(result + narrow, gate * sigmoid * up * weight, mask=inside)
        else:
            grad = tl.load(output_grad + narrow, mask=inside, other=0.0).to(tl.float32) * sigmoid
            weight_grad += grad * gate * up
            tl.store(result + wide, grad * weight * up * (1.0 + gate * (1.0 - sigmoid)), mask=inside)
            tl.store(result + wide + inner, grad * weight * gate, mask=inside)
    if output_grad is not None:
        tl.store(weights_grad + row, tl.sum(weight_grad))


@triton.jit
def zero_idle_kernel(matrices: tl.tensor, ends: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    expert = tl.program_id(0).to(tl.int64)
    if tl.load(ends + expert) == tl.load(ends + expert - 1, mask=expert > 0, other=0):
        for start in range(tl.program_id(1) * BLOCK, size, tl.num_programs(1) * BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(matrices + expert * size + at, tl.zeros([BLOCK], tl.float32), mask=at < size)


def _move_rows(kernel: Any, source: Tensor, token_rows: Tensor, count: int) -> Tensor:
    """Return the `count` rows that the kernel makes from `source`."""
    (tokens, k), hidden = token_rows.shape, source.shape[1]
    result, grid = source.new_empty(count, hidden), (tokens, triton.cdiv(hidden, BLOCK))
    launch(kernel, grid, source.contiguous(), token_rows.contiguous(), result, hidden, K=k, BLOCK=BLOCK)
    return result


def _copy_to_rows(tokens: Tensor, token_rows: Tensor, backend: str) -> Tensor:
    if backend == "triton":
        return _move_rows(permute_kernel, tokens, token_rows, token_rows.numel())
    return tokens.new_empty(token_rows.numel(), tokens.shape[1]).index_put_((token_rows,), tokens[:, None])


def _sum_by_token(rows: Tensor, token_rows: Tensor, backend: str) -> Tensor:
    if backend == "triton":
        return _move_rows(unpermute_kernel, rows, token_rows, len(token_rows))
    return rows[token_rows].sum(1, dtype=torch.float32).to(rows.dtype)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, token_rows: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(token_rows)
        ctx.backend = backend
        return _copy_to_rows(tokens, token_rows, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum_by_token(grad, ctx.saved_tensors[0], ctx.backend), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_rows: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(token_rows)
        ctx.backend = backend
        return _sum_by_token(rows, token_rows, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _copy_to_rows(grad, ctx.saved_tensors[0], ctx.backend), None, None


class _WeightedSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up, weights)
        rows, inner = len(gate_up), gate_up.shape[1] // 2
        output = gate_up.new_empty(rows, inner)
        launch(weighted_swiglu_kernel, (rows,), gate_up, weights, None, output, None, inner, BLOCK=BLOCK)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate_up, weights = ctx.saved_tensors
        (rows, inner), grads = grad.shape, (torch.empty_like(gate_up), torch.empty_like(weights))
        launch(weighted_swiglu_kernel, (rows,), gate_up, weights, grad.contiguous(), *grads, inner, BLOCK=BLOCK)
        return grads
