"""The kernel behind `objectives.ClippedLoss`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid_grpo_kernels.backend import launch

BLOCK = 512  # tokens

_MAX_LOG_RATIO = tl.constexpr(20.0)
_MAX_KL = tl.constexpr(10.0)


@triton.jit
def _clip(value: tl.tensor, low: float, high: float) -> tl.tensor:
    """Clamp, keeping NaN. `tl.minimum` and `tl.maximum` drop NaN on a GPU, which would hide a diverged run."""
    return tl.where(value < low, low, tl.where(value > high, high, value))


@triton.jit(
    do_not_specialize=["tokens"],
    do_not_specialize_on_alignment=["logprobs", "advantages", "weights", "old_logprobs", "ref_logprobs"],
)
def clipped_loss_kernel(
    logprobs: tl.tensor,
    advantages: tl.tensor,
    weights: tl.tensor,
    old_logprobs: tl.tensor,
    ref_logprobs: tl.tensor,
    losses: tl.tensor,
    grads: tl.tensor,
    tokens: int,
    low: float,
    high: float,
    beta: float,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < tokens
    weight = tl.load(weights + offsets, mask=inside, other=0.0)
    # A masked token's inputs are never read, so nothing in them can overflow.
    has_weight = weight != 0.0
    logprob = tl.load(logprobs + offsets, mask=has_weight, other=0.0)
    advantage = tl.load(advantages + offsets, mask=has_weight, other=0.0)

    ratio = tl.exp(logprob - tl.load(old_logprobs + offsets, mask=has_weight, other=0.0))
    unclipped = ratio * advantage
    clipped = _clip(ratio, low, high) * advantage
    loss = -tl.where(clipped < unclipped, clipped, unclipped)
    grad = -tl.where(clipped < unclipped, 0.0, unclipped)  # The ratio is its own derivative.

    if ref_logprobs is not None:
        log_ratio = _clip(
            tl.load(ref_logprobs + offsets, mask=has_weight, other=0.0) - logprob, -_MAX_LOG_RATIO, _MAX_LOG_RATIO
        )
        ref_ratio = tl.exp(log_ratio)
        kl = ref_ratio - log_ratio - 1.0
        # Wherever the log-ratio is clipped the KL is too, so one test stops the gradient for both.
        loss += beta * tl.where(kl > _MAX_KL, _MAX_KL, kl)
        grad += beta * tl.where(kl > _MAX_KL, 0.0, 1.0 - ref_ratio)

    tl.store(losses + offsets, weight * loss, mask=inside)
    tl.store(grads + offsets, weight * grad, mask=inside)


def clipped_loss(
    logprobs: Tensor,
    advantages: Tensor,
    weights: Tensor,
    old_logprobs: Tensor,
    ref_logprobs: Tensor | None,
    low: float,
    high: float,
    beta: float,
) -> tuple[Tensor, Tensor]:
    """Return the losses and their gradients, for a ratio clipped to [low, high]. All tensors are [tokens] fp32."""
    tokens = len(logprobs)
    losses, grads = (logprobs.new_empty(tokens, dtype=torch.float32) for _ in range(2))
    per_token = [tensor.contiguous() for tensor in (advantages, weights, old_logprobs)]
    reference = None if ref_logprobs is None else ref_logprobs.contiguous()
    arguments = (*per_token, reference, losses, grads, tokens, low, high, beta)
    launch(clipped_loss_kernel, (triton.cdiv(tokens, BLOCK),), logprobs.contiguous(), *arguments, BLOCK=BLOCK)
    return losses, grads
