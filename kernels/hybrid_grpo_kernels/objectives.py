"""Objectives for the fused loss: a loss for each token, as a function of the log-probabilities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from hybrid_grpo_kernels.clipped_loss import clipped_loss


class Objective(Protocol):
    def __call__(self, logprobs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """Return the weighted losses of the tokens at `rows`, and the gradient of their sum by `logprobs`."""


def from_function(fn: Callable[[Tensor, slice], Tensor]) -> Objective:
    """Build the objective whose weighted losses are `fn(logprobs, rows)`, differentiated by autograd."""

    def objective(logprobs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            leaf = logprobs.detach().requires_grad_()
            losses = fn(leaf, rows)
            if losses.shape != leaf.shape:
                raise ValueError(f"expected a loss for each of {len(leaf)} tokens, got shape {list(losses.shape)}")
            (grad,) = torch.autograd.grad(losses.sum(), leaf)
        return losses.detach(), grad

    return objective


def linear(coefficients: Tensor) -> Objective:
    """Build the objective whose gradient is `coefficients`, which is [T]."""
    return lambda logprobs, rows: (coefficients[rows] * logprobs, coefficients[rows])


@dataclass(frozen=True)
class ClippedLoss:
    """weights * (-min(r * A, clip(r) * A) + beta * KL) in one Triton kernel, with r = exp(logprobs - old_logprobs).

    KL is exp(d) - d - 1, at most 10, for d = ref_logprobs - logprobs clamped to [-20, 20].
    A token of weight 0 has a loss and a gradient of exactly 0, whatever its other inputs hold.
    """

    advantages: Tensor  # [T] fp32, like the other three
    weights: Tensor
    old_logprobs: Tensor | None  # None: on-policy, so r = 1
    ref_logprobs: Tensor | None
    epsilon_low: float
    epsilon_high: float
    beta: float

    def __post_init__(self) -> None:
        expected = (torch.float32, [self.weights.numel()], self.weights.device)
        for name in ("weights", "advantages", "old_logprobs", "ref_logprobs"):
            tensor = getattr(self, name)
            if tensor is not None and (found := (tensor.dtype, list(tensor.shape), tensor.device)) != expected:
                raise ValueError(f"{name} must have dtype, shape and device {expected}, got {found}")
        if not (self.epsilon_low >= 0 and self.epsilon_high >= 0):
            raise ValueError(f"epsilons must be at least 0, got {self.epsilon_low} and {self.epsilon_high}")
        if self.beta != 0 and self.ref_logprobs is None:
            raise ValueError(f"beta = {self.beta} needs ref_logprobs")

    def __call__(self, logprobs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        weights = self.weights[rows]
        # The kernel would read past the end of a shorter tensor.
        if logprobs.shape != weights.shape or logprobs.device != weights.device:
            raise ValueError(
                f"the loss holds {len(weights)} tokens at {rows} on {weights.device}, "
                f"but logprobs has shape {list(logprobs.shape)} on {logprobs.device}"
            )
        old = logprobs if self.old_logprobs is None else self.old_logprobs[rows]
        ref = None if self.ref_logprobs is None or self.beta == 0 else self.ref_logprobs[rows]
        low, high = 1.0 - self.epsilon_low, 1.0 + self.epsilon_high
        return clipped_loss(logprobs, self.advantages[rows], weights, old, ref, low, high, float(self.beta))
