"""Token log-probabilities as an ordinary differentiable function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hybrid_grpo_kernels.fused_loss import Head, fused_linear_loss, logprobs_with_hidden_grad, token_stats
from hybrid_grpo_kernels.objectives import linear


def token_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float = 1.0, backend: str = "auto"
) -> Tensor:
    """Return `log_softmax(hidden @ weight.T / temperature)` at `targets`, without the full logits.

    [T, H], [V, H], [T] -> [T] float32, differentiable in `hidden` and `weight`. A target outside [0, V) gets -inf.
    `backend` is "triton", "torch", or "auto" for Triton on CUDA and PyTorch elsewhere.
    """
    head = Head(weight, temperature=temperature, backend=backend)
    if torch.is_grad_enabled() and weight.requires_grad:
        return _Trainable.apply(hidden, weight, targets, head)
    if torch.is_grad_enabled() and hidden.requires_grad:
        return _Frozen.apply(hidden, targets, head)
    return token_stats(hidden, head, targets).logprobs


class _Frozen(torch.autograd.Function):
    """Two GEMMs, both in the forward pass. The backward pass only scales rows."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, targets: Tensor, head: Head) -> Tensor:
        result = logprobs_with_hidden_grad(hidden, head, targets)
        ctx.save_for_backward(result.hidden_grad)
        return result.logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (hidden_grad,) = ctx.saved_tensors
        return torch.mul(hidden_grad, upstream[:, None], out=torch.empty_like(hidden_grad)), None, None


class _Trainable(torch.autograd.Function):
    """Four GEMMs: the weight's gradient needs the upstream one, so the backward pass computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: Head) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.temperature, ctx.backend = head.temperature, head.backend
        return token_stats(hidden, head, targets).logprobs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, targets = ctx.saved_tensors
        head = Head(weight, temperature=ctx.temperature, backend=ctx.backend)
        weight_grad = weight.new_zeros(weight.shape, dtype=torch.float32)
        hidden_grad = fused_linear_loss(hidden, head, targets, linear(upstream), weight_grad).hidden_grad
        return hidden_grad, weight_grad.to(weight.dtype), None, None
