"""Advantage estimators, and the skipping of samples whose advantage is 0."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from statistics import fmean, stdev

from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.records import Sample, Score

# How much better each completion did than the others of its prompt.
#
# A completion with no reward stays out of every statistic, and gets 0.


STD_OFFSET = 1e-4

type Values = Sequence[float | None]  # one per completion of a group


def present(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def reward_std(rewards: Iterable[float | None]) -> float:
    """The unbiased standard deviation of the rewards that exist. Exactly 0 where they are all equal."""
    scored = present(rewards)
    return stdev(scored) if len(set(scored)) > 1 else 0.0


def group_mean_baseline(rewards: Values) -> Values:
    scored = present(rewards)
    # The mean of equal floats may round to another one.
    mean = fmean(scored) if len(set(scored)) > 1 else max(scored, default=0.0)
    return [None if reward is None else reward - mean for reward in rewards]


def leave_one_out_baseline(rewards: Values) -> Values:
    count = len(present(rewards))
    return [value and value * count / (count - 1) for value in group_mean_baseline(rewards)]


@dataclass(frozen=True)
class Estimator:
    centre: Callable[[Values], Values]  # takes the baseline off a group's rewards
    scale_rewards: str  # its defaults for these two flags
    kl_in_reward: bool
    scales_by_centred: bool = False  # the standard deviation is that of the centred rewards


ESTIMATORS = {
    "grpo": Estimator(group_mean_baseline, "group", kl_in_reward=False),
    "rloo": Estimator(leave_one_out_baseline, "none", kl_in_reward=True),
    "reinforce_plus_plus": Estimator(group_mean_baseline, "batch", kl_in_reward=True, scales_by_centred=True),
}

# For each --scale_rewards but gdpo, each group's divisor.
DIVISORS: dict[str, Callable[[Sequence[Values]], list[float]]] = {
    "group": lambda groups: [reward_std(group) + STD_OFFSET for group in groups],
    "batch": lambda groups: [reward_std(chain(*groups)) + STD_OFFSET] * len(groups),
    "none": lambda groups: [1.0] * len(groups),
}


def advantages(groups: Sequence[Sequence[Score]], weights: Sequence[float], settings: LossSettings) -> list[float]:
    """For all that was sampled at once, group after group. `weights` has one value per reward function."""
    estimator = ESTIMATORS[settings.advantage_estimator]
    scaling = settings.scale_rewards or estimator.scale_rewards
    if scaling == "gdpo":
        return _decoupled(groups, weights, settings.gdpo_epsilon)
    rewards = [[score.total for score in group] for group in groups]
    centred = [estimator.centre(group) for group in rewards]
    divisors = DIVISORS[scaling](centred if estimator.scales_by_centred else rewards)
    return [value for group, divisor in zip(centred, divisors, strict=True) for value in _divided(group, divisor)]


def _decoupled(groups: Sequence[Sequence[Score]], weights: Sequence[float], offset: float) -> list[float]:
    """GDPO: each function is standardised in its group, and their weighted sum over all groups."""
    sums: list[float | None] = []
    for group in groups:
        columns = zip(*(score.rewards.values() for score in group), strict=True)
        standardised = [_divided(group_mean_baseline(column), reward_std(column) + offset) for column in columns]
        for score, row in zip(group, zip(*standardised, strict=True), strict=True):
            weighted = sum(weight * value for weight, value in zip(weights, row, strict=True))
            sums.append(None if score.total is None else weighted)
    # Their mean is 0 already, and taking it off would only add rounding errors to the flat groups.
    return _divided(sums, reward_std(sums) + offset)


def _divided(values: Values, divisor: float) -> list[float]:
    return [(value or 0.0) / divisor for value in values]


# Metrics that compare the trainer with the sampler. They are means over the tokens that the trainer computed.
COMPARISONS = ("rollout/logprob_gap", "rollout_correction/is_weight_mean")


def without_zero_advantage(samples: Sequence[Sample]) -> list[Sample]:
    """The idle ones keep their places, all masked. Take the loss's normalisers from `samples`, not from these."""
    return [sample if sample.advantage else replace(sample, filtered=True) for sample in samples]


def rollout_logprobs(sample: Sample) -> tuple[float, ...]:
    """One per token that has a loss."""
    return tuple(compress(sample.completion.logprobs, sample.loss_mask))


def skipped_entropy(samples: Sequence[Sample], computed: Sequence[Sample]) -> float:
    """The summed entropy of the skipped tokens, estimated by the surprise of each at being drawn.

    To leave them out would hide a collapse: it is where entropy is low that a group's rewards are all equal.
    """
    return -sum(sum(rollout_logprobs(sample)) for sample, kept in zip(samples, computed, strict=True) if kept.filtered)
