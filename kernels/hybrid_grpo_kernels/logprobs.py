"""Token log-probabilities as an ordinary differentiable function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hybrid_grpo_kernels.sweep import Head, sweep, token_stats


def token_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float = 1.0, backend: str = "auto"
) -> Tensor:
    """`log_softmax(hidden @ weight.T / temperature)` at `targets`, holding one chunk of logits at a time.

    [T, H], [V, H], [T] -> [T] float32, differentiable in `hidden` and `weight`. A target outside [0, V) gets -inf.
    `backend` is "triton", "torch", or "auto" for Triton on CUDA and PyTorch elsewhere.
    """
    return _TokenLogprobs.apply(hidden, weight, targets, temperature, backend)


class _TokenLogprobs(torch.autograd.Function):
    """The upstream gradient isn't known in the forward pass, so the backward pass computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, backend: str) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.temperature, ctx.backend = temperature, backend
        return token_stats(hidden, Head(weight, temperature=temperature, backend=backend), targets).logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets = ctx.saved_tensors
        head = Head(weight, temperature=ctx.temperature, backend=ctx.backend)
        weight_grad = weight.new_zeros(weight.shape, dtype=torch.float32) if ctx.needs_input_grad[1] else None

        def linear(logprobs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            return upstream[rows] * logprobs, upstream[rows]

        hidden_grad = sweep(hidden, head, targets, linear, weight_grad).hidden_grad
        return hidden_grad, None if weight_grad is None else weight_grad.to(weight.dtype), None, None, None
