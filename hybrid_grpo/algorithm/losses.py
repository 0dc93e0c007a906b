"""The loss types. Each is a function of one token's importance ratio, and a weight for each completion's tokens.

A step's loss is the weighted sum over all its tokens. The weights include the normaliser, so the sum can be split over
micro-batches and ranks in any way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from hybrid_grpo.algorithm.importance import MAX_LOG_RATIO, LossInputs, policy_ratios, rollout_weights
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.records import Sample

MAX_KL = 10.0
CISPO_DEFAULT_CAP = 5.0


def clip_range(settings: LossSettings) -> tuple[float, float]:
    """Return the lower and upper bounds of PPO's clip."""
    return 1 - settings.epsilon, 1 + (settings.epsilon if settings.epsilon_high is None else settings.epsilon_high)


def cispo_range(settings: LossSettings) -> tuple[float, float]:
    """Return the bounds of CISPO's importance weight.

    A cap below 1 would clip every on-policy token, so an --epsilon_high below 1 is read as 1 + epsilon_high.
    """
    high = CISPO_DEFAULT_CAP if settings.epsilon_high is None else settings.epsilon_high
    return 0.0, high if high >= 1 else 1 + high


def clipped_loss(logprobs: Tensor, ratios: Tensor, advantages: Tensor, settings: LossSettings) -> Tensor:
    """Return PPO's clipped loss per token. --delta also caps the ratio of the unclipped term."""
    unclipped = (ratios.clamp(max=settings.delta) if settings.delta else ratios) * advantages
    clipped = ratios.clamp(*clip_range(settings)) * advantages
    return -torch.where(clipped < unclipped, clipped, unclipped)


def cispo_loss(logprobs: Tensor, ratios: Tensor, advantages: Tensor, settings: LossSettings) -> Tensor:
    """Return CISPO's loss per token: REINFORCE, weighted by the capped ratio, which has no gradient."""
    return -ratios.detach().clamp(*cispo_range(settings)) * advantages * logprobs


def sapo_loss(logprobs: Tensor, ratios: Tensor, advantages: Tensor, settings: LossSettings) -> Tensor:
    """Return SAPO's loss per token, in which a sigmoid of the ratio replaces the clip."""
    tau = torch.full_like(ratios, settings.tau_neg).masked_fill(advantages > 0, settings.tau_pos)
    return -advantages * 4 / tau * torch.sigmoid(tau * (ratios - 1))


@dataclass(frozen=True)
class PolicyTerm:
    """The policy-gradient part of a loss type."""

    losses: Callable[[Tensor, Tensor, Tensor, LossSettings], Tensor]
    bounds: Callable[[LossSettings], tuple[float, float]]  # a ratio beyond them is logged as clipped
    flags: tuple[str, ...]  # which of the loss-specific flags this term reads
    default_epsilon_high: float | None = None  # None means the value of --epsilon


CLIPPED = PolicyTerm(clipped_loss, clip_range, ("epsilon", "epsilon_high", "delta"))
CISPO = PolicyTerm(cispo_loss, cispo_range, ("epsilon_high",), CISPO_DEFAULT_CAP)
SAPO = PolicyTerm(sapo_loss, lambda _: (0.0, inf), ("tau_pos", "tau_neg"))


def grpo_weights(lengths: Sequence[int], max_length: int) -> list[float]:
    """Return weights that average over each completion's tokens, and then over the completions."""
    return [1 / (max(length, 1) * len(lengths)) for length in lengths]


def dapo_weights(lengths: Sequence[int], max_length: int) -> list[float]:
    """Return weights that average over all tokens of the step."""
    return [1 / max(sum(lengths), 1)] * len(lengths)


def dr_grpo_weights(lengths: Sequence[int], max_length: int) -> list[float]:
    """Return weights that divide by a constant: the number of completions times the length limit."""
    return [1 / (max_length * len(lengths))] * len(lengths)


@dataclass(frozen=True)
class LossType:
    """One value of --loss_type."""

    policy_term: PolicyTerm
    weights: Callable[[Sequence[int], int], list[float]]  # (the step's unmasked lengths, the length limit) -> weights


LOSS_TYPES = {
    "grpo": LossType(CLIPPED, grpo_weights),
    "bnpo": LossType(CLIPPED, dapo_weights),
    "dapo": LossType(CLIPPED, dapo_weights),
    "dr_grpo": LossType(CLIPPED, dr_grpo_weights),
    "cispo": LossType(CISPO, dapo_weights),
    "sapo": LossType(SAPO, grpo_weights),
}


def completion_weights(batch: Sequence[Sample], max_length: int, settings: LossSettings) -> list[float]:
    """Return, for each sample of the step, the weight of each of its tokens in the loss."""
    return LOSS_TYPES[settings.loss_type].weights([sample.loss_tokens for sample in batch], max_length)


def kl_estimate(logprobs: Tensor, inputs: LossInputs, settings: LossSettings) -> Tensor:
    """Return the k3 estimate of the KL divergence from the reference model, per token."""
    assert inputs.ref_logprobs is not None
    log_ratio = inputs.ref_logprobs - logprobs
    if settings.use_bias_correction_kl:
        return (log_ratio.exp() - log_ratio - 1) * (logprobs - inputs.old(logprobs)).exp()
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return (log_ratio.exp() - log_ratio - 1).clamp(max=MAX_KL)


def token_losses(logprobs: Tensor, inputs: LossInputs, settings: LossSettings) -> Tensor:
    """Return each token's weighted loss: the policy term, times the rollout correction, plus the KL term.

    With the Triton backend, the plain clipped loss uses `ClippedLoss` instead: see `FusedLMHead._make_objective`.
    """
    ratios = policy_ratios(logprobs, inputs, settings)
    losses = LOSS_TYPES[settings.loss_type].policy_term.losses(logprobs, ratios, inputs.advantages, settings)
    if settings.rollout_importance_sampling_mode:
        losses = losses * rollout_weights(logprobs, inputs, settings)
    if inputs.ref_logprobs is not None:
        losses = losses + settings.beta * kl_estimate(logprobs, inputs, settings)
    return losses * inputs.loss_weights


def token_metrics(logprobs: Tensor, inputs: LossInputs, settings: LossSettings) -> dict[str, Tensor]:
    """Return per-token values by metric name. Their means over the step's tokens are logged."""
    ratios = policy_ratios(logprobs, inputs, settings)
    low, high = LOSS_TYPES[settings.loss_type].policy_term.bounds(settings)
    under, over = (ratios < low) & (inputs.advantages < 0), (ratios > high) & (inputs.advantages > 0)
    trainer_logprobs = logprobs if inputs.old_is_rollout else inputs.old(logprobs)
    metrics = {
        "clip_ratio/low_mean": under,
        "clip_ratio/high_mean": over,
        "clip_ratio/region_mean": under | over,
        "rollout/logprob_gap": (trainer_logprobs - inputs.rollout_logprobs).abs(),
    }
    if settings.rollout_importance_sampling_mode:
        metrics["rollout_correction/is_weight_mean"] = rollout_weights(logprobs, inputs, settings)
    if inputs.ref_logprobs is not None:
        metrics["kl"] = kl_estimate(logprobs, inputs, settings)
    return metrics


def supervised_losses(logprobs: Tensor, settings: LossSettings) -> Tensor:
    """Return CHORD's cross-entropy per token. Its phi function down-weights very likely and very unlikely tokens."""
    probabilities = logprobs.detach().exp()
    return -logprobs * (probabilities * (1 - probabilities) if settings.chord_enable_phi_function else 1.0)
