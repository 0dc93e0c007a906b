"""Loss types: a function of one token's log-probability, and a weight for each completion's tokens.

A step's loss is the weighted sum over all its tokens. The weights hold the whole normaliser, so the sum can be cut
into micro-batches and ranks in any way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hybrid_grpo.config.algorithm import LossSettings

MAX_LOG_RATIO = 20.0
MAX_KL = 10.0


@dataclass(frozen=True)
class TokenTerms:
    """What the loss knows of each token besides its log-probability. All are [tokens], float32."""

    advantages: Tensor
    weights: Tensor  # 0 masks the token
    old_logprobs: Tensor | None  # None on-policy, where they are the current ones
    ref_logprobs: Tensor | None  # None where beta is 0

    def __getitem__(self, rows: slice) -> "TokenTerms":
        old, ref = (None if values is None else values[rows] for values in (self.old_logprobs, self.ref_logprobs))
        return TokenTerms(self.advantages[rows], self.weights[rows], old, ref)


def ratios(logprobs: Tensor, terms: TokenTerms) -> Tensor:
    old = logprobs.detach() if terms.old_logprobs is None else terms.old_logprobs
    # Masked before exp: an overflow times a zero weight would be NaN.
    return torch.where(terms.weights != 0, logprobs - old, 0.0).exp()


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    log_ratio = (ref_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.exp() - log_ratio - 1).clamp(max=MAX_KL)


def is_clipped(logprobs: Tensor, terms: TokenTerms, settings: LossSettings) -> Tensor:
    return (ratios(logprobs, terms) - 1) * terms.advantages.sign() > settings.epsilon


def clipped_surrogate(logprobs: Tensor, terms: TokenTerms, settings: LossSettings) -> Tensor:
    ratio = ratios(logprobs, terms)
    bounded = ratio.detach().clamp(1 - settings.epsilon, 1 + settings.epsilon)
    return -terms.advantages * torch.where(is_clipped(logprobs, terms, settings), bounded, ratio)


def mean_per_completion(lengths: Sequence[int], max_length: int) -> list[float]:
    return [1 / (max(length, 1) * len(lengths)) for length in lengths]


@dataclass(frozen=True)
class LossType:
    policy_term: Callable[[Tensor, TokenTerms, LossSettings], Tensor]
    weights: Callable[[Sequence[int], int], list[float]]  # from all the step's completion lengths, and their limit


LOSS_TYPES = {"grpo": LossType(clipped_surrogate, mean_per_completion)}


def token_losses(logprobs: Tensor, terms: TokenTerms, settings: LossSettings) -> Tensor:
    losses = LOSS_TYPES[settings.loss_type].policy_term(logprobs, terms, settings)
    if terms.ref_logprobs is not None:
        losses = losses + settings.beta * kl_estimate(logprobs, terms.ref_logprobs)
    return losses * terms.weights
