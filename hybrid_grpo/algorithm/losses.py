"""Loss types: a function of one token's ratio, and a weight for each completion's tokens.

A step's loss is the weighted sum over all its tokens. The weights hold the whole normaliser, so the sum can be cut
into micro-batches and ranks in any way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from hybrid_grpo.algorithm.importance import MAX_LOG_RATIO, TokenTerms, policy_ratios, rollout_weights
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.records import Sample

MAX_KL = 10.0
DEFAULT_CAP = 5.0


def clip_range(settings: LossSettings) -> tuple[float, float]:
    return 1 - settings.epsilon, 1 + (settings.epsilon if settings.epsilon_high is None else settings.epsilon_high)


def cap_range(settings: LossSettings) -> tuple[float, float]:
    """A cap under 1 would act on every on-policy token, so a small --epsilon_high is meant as it is for a clip."""
    high = DEFAULT_CAP if settings.epsilon_high is None else settings.epsilon_high
    return 0.0, high if high >= 1 else 1 + high


def clipped_loss(logprobs: Tensor, ratios: Tensor, advantages: Tensor, settings: LossSettings) -> Tensor:
    free = (ratios.clamp(max=settings.delta) if settings.delta else ratios) * advantages
    clipped = ratios.clamp(*clip_range(settings)) * advantages
    return -torch.where(clipped < free, clipped, free)


def cispo_loss(logprobs: Tensor, ratios: Tensor, advantages: Tensor, settings: LossSettings) -> Tensor:
    return -ratios.detach().clamp(*cap_range(settings)) * advantages * logprobs


def sapo_loss(logprobs: Tensor, ratios: Tensor, advantages: Tensor, settings: LossSettings) -> Tensor:
    tau = torch.full_like(ratios, settings.tau_neg).masked_fill(advantages > 0, settings.tau_pos)
    return -advantages * 4 / tau * torch.sigmoid(tau * (ratios - 1))


@dataclass(frozen=True)
class PolicyTerm:
    losses: Callable[[Tensor, Tensor, Tensor, LossSettings], Tensor]
    bounds: Callable[[LossSettings], tuple[float, float]]  # a ratio beyond them is logged as clipped
    flags: tuple[str, ...]  # the settings that it reads, of those that some terms ignore
    default_epsilon_high: float | None = None  # where it isn't --epsilon


CLIPPED = PolicyTerm(clipped_loss, clip_range, ("epsilon", "epsilon_high", "delta"))
CAPPED = PolicyTerm(cispo_loss, cap_range, ("epsilon_high",), DEFAULT_CAP)
GATED = PolicyTerm(sapo_loss, lambda _: (0.0, inf), ("tau_pos", "tau_neg"))


def grpo_weights(lengths: Sequence[int], max_length: int) -> list[float]:
    return [1 / (max(length, 1) * len(lengths)) for length in lengths]


def dapo_weights(lengths: Sequence[int], max_length: int) -> list[float]:
    return [1 / max(sum(lengths), 1)] * len(lengths)


def dr_grpo_weights(lengths: Sequence[int], max_length: int) -> list[float]:
    return [1 / (max_length * len(lengths))] * len(lengths)


@dataclass(frozen=True)
class LossType:
    policy_term: PolicyTerm
    weights: Callable[[Sequence[int], int], list[float]]  # from all the step's unmasked lengths, and their limit


LOSS_TYPES = {
    "grpo": LossType(CLIPPED, grpo_weights),
    "bnpo": LossType(CLIPPED, dapo_weights),
    "dapo": LossType(CLIPPED, dapo_weights),
    "dr_grpo": LossType(CLIPPED, dr_grpo_weights),
    "cispo": LossType(CAPPED, dapo_weights),
    "sapo": LossType(GATED, grpo_weights),
}


def completion_weights(batch: Sequence[Sample], max_length: int, settings: LossSettings) -> list[float]:
    return LOSS_TYPES[settings.loss_type].weights([sum(sample.loss_mask) for sample in batch], max_length)


def kl_estimate(logprobs: Tensor, terms: TokenTerms, settings: LossSettings) -> Tensor:
    assert terms.ref_logprobs is not None
    drift = terms.ref_logprobs - logprobs
    if settings.use_bias_correction_kl:
        return (drift.exp() - drift - 1) * (logprobs - terms.old(logprobs)).exp()
    drift = drift.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (drift.exp() - drift - 1).clamp(max=MAX_KL)


def token_losses(logprobs: Tensor, terms: TokenTerms, settings: LossSettings) -> Tensor:
    ratios = policy_ratios(logprobs, terms, settings)
    losses = LOSS_TYPES[settings.loss_type].policy_term.losses(logprobs, ratios, terms.advantages, settings)
    if settings.rollout_importance_sampling_mode:
        losses = losses * rollout_weights(logprobs, terms, settings)
    if terms.ref_logprobs is not None:
        losses = losses + settings.beta * kl_estimate(logprobs, terms, settings)
    return losses * terms.weights


def token_metrics(logprobs: Tensor, terms: TokenTerms, settings: LossSettings) -> dict[str, Tensor]:
    """By name, the values whose mean over a step's tokens is logged."""
    ratios = policy_ratios(logprobs, terms, settings)
    low, high = LOSS_TYPES[settings.loss_type].policy_term.bounds(settings)
    under, over = (ratios < low) & (terms.advantages < 0), (ratios > high) & (terms.advantages > 0)
    trainers = logprobs if terms.old_is_rollout else terms.old(logprobs)
    metrics = {
        "clip_ratio/low_mean": under,
        "clip_ratio/high_mean": over,
        "clip_ratio/region_mean": under | over,
        "rollout/logprob_gap": (trainers - terms.rollout_logprobs).abs(),
    }
    if settings.rollout_importance_sampling_mode:
        metrics["rollout_correction/is_weight_mean"] = rollout_weights(logprobs, terms, settings)
    if terms.ref_logprobs is not None:
        metrics["kl"] = kl_estimate(logprobs, terms, settings)
    return metrics


def supervised_losses(logprobs: Tensor, settings: LossSettings) -> Tensor:
    """CHORD's cross-entropy. Its phi function plays down the tokens that are nearly certain or nearly impossible."""
    probabilities = logprobs.detach().exp()
    return -logprobs * (probabilities * (1 - probabilities) if settings.chord_enable_phi_function else 1.0)
