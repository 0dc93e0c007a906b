"""Advantage estimators, and the skipping of samples whose advantage is 0.

An advantage says how much better a completion did than the others of its prompt. A completion with no reward is
excluded from every statistic, and its advantage is 0.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean, stdev

from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.distributed.holders import rollout_logprobs, total
from hybrid_grpo.records import Sample, Score

STD_EPSILON = 1e-4
# Metrics that compare the trainer with the sampler. They are means over the tokens that the trainer computed.
SAMPLER_COMPARISON_METRICS = ("rollout/logprob_gap", "rollout_correction/is_weight_mean")

type Values = Sequence[float | None]  # one per completion of a group


def drop_none(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def reward_std(rewards: Iterable[float | None]) -> float:
    """Return the unbiased standard deviation of the rewards that are not None. Exactly 0 if they are all equal."""
    scored = drop_none(rewards)
    return stdev(scored) if len(set(scored)) > 1 else 0.0


def group_mean_baseline(rewards: Values) -> Values:
    """Subtract the group's mean from each reward."""
    scored = drop_none(rewards)
    # The mean of equal floats can differ from them by rounding, and their advantage must be exactly 0.
    mean = fmean(scored) if len(set(scored)) > 1 else max(scored, default=0.0)
    return [None if reward is None else reward - mean for reward in rewards]


def leave_one_out_baseline(rewards: Values) -> Values:
    """Subtract from each reward the mean of the group's other rewards (RLOO)."""
    count = len(drop_none(rewards))
    return [value and value * count / (count - 1) for value in group_mean_baseline(rewards)]


@dataclass(frozen=True)
class Estimator:
    """One value of --advantage_estimator."""

    subtract_baseline: Callable[[Values], Values]
    scale_rewards: str  # this and the next field are the estimator's defaults for the flags of the same name
    kl_in_reward: bool
    scales_by_centred: bool = False  # the standard deviation is that of the centred rewards


ESTIMATORS = {
    "grpo": Estimator(group_mean_baseline, "group", kl_in_reward=False),
    "rloo": Estimator(leave_one_out_baseline, "none", kl_in_reward=True),
    "reinforce_plus_plus": Estimator(group_mean_baseline, "batch", kl_in_reward=True, scales_by_centred=True),
}

# For each value of --scale_rewards except gdpo: a function that returns each group's divisor.
DIVISORS: dict[str, Callable[[Sequence[Values]], list[float]]] = {
    "group": lambda groups: [reward_std(group) + STD_EPSILON for group in groups],
    "batch": lambda groups: [reward_std(chain(*groups)) + STD_EPSILON] * len(groups),
    "none": lambda groups: [1.0] * len(groups),
}


def advantages(groups: Sequence[Sequence[Score]], weights: Sequence[float], settings: LossSettings) -> list[float]:
    """Return the advantages of all completions of one generation, group after group.

    `weights` has one value per reward function.
    """
    estimator = ESTIMATORS[settings.advantage_estimator]
    scaling = settings.scale_rewards or estimator.scale_rewards
    if scaling == "gdpo":
        return _gdpo_advantages(groups, weights, settings.gdpo_epsilon)
    rewards = [[score.total for score in group] for group in groups]
    centred = [estimator.subtract_baseline(group) for group in rewards]
    divisors = DIVISORS[scaling](centred if estimator.scales_by_centred else rewards)
    return [value for group, divisor in zip(centred, divisors, strict=True) for value in _divide(group, divisor)]


def _gdpo_advantages(groups: Sequence[Sequence[Score]], weights: Sequence[float], epsilon: float) -> list[float]:
    """Standardise each reward function within its group, and then their weighted sum over all groups."""
    sums: list[float | None] = []
    for group in groups:
        columns = zip(*(score.rewards.values() for score in group), strict=True)
        standardised = [_divide(group_mean_baseline(column), reward_std(column) + epsilon) for column in columns]
        for score, row in zip(group, zip(*standardised, strict=True), strict=True):
            weighted = sum(weight * value for weight, value in zip(weights, row, strict=True))
            sums.append(None if score.total is None else weighted)
    # Their mean is 0 already, and subtracting it would only add rounding errors to zero-variance groups.
    return _divide(sums, reward_std(sums) + epsilon)


def _divide(values: Values, divisor: float) -> list[float]:
    return [(value or 0.0) / divisor for value in values]


def mask_zero_advantage(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples in the same order, with every zero-advantage sample fully masked.

    Compute the loss's normalisers from `samples`, not from the result.
    """
    return [sample if sample.advantage else replace(sample, filtered=True) for sample in samples]


def skipped_entropy(samples: Sequence[Sample], computed: Sequence[Sample]) -> float:
    """Estimate the summed entropy of the skipped tokens as -sum(rollout log-probabilities).

    Ignoring these tokens would hide an entropy collapse, because zero-variance groups tend to have low entropy.
    """
    skipped = (sample for sample, kept in zip(samples, computed, strict=True) if kept.filtered)
    return -sum(total(rollout_logprobs(sample)) for sample in skipped)
