"""How much better each completion did than the others of its prompt.

A completion with no reward stays out of every statistic, and gets 0.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean, stdev

from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.runtime.records import Score

STD_OFFSET = 1e-4

type Values = Sequence[float | None]  # one per completion of a group


def present(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def reward_spread(rewards: Iterable[float | None]) -> float:
    """The unbiased standard deviation of the rewards that exist. Exactly 0 where they are all equal."""
    scored = present(rewards)
    return stdev(scored) if len(set(scored)) > 1 else 0.0


def less_the_mean(rewards: Values) -> Values:
    scored = present(rewards)
    # The mean of equal floats may round to another one.
    mean = fmean(scored) if len(set(scored)) > 1 else max(scored, default=0.0)
    return [None if reward is None else reward - mean for reward in rewards]


def less_the_mean_of_the_others(rewards: Values) -> Values:
    count = len(present(rewards))
    return [value and value * count / (count - 1) for value in less_the_mean(rewards)]


@dataclass(frozen=True)
class Estimator:
    centre: Callable[[Values], Values]  # takes the baseline off a group's rewards
    scale_rewards: str  # its defaults for these two flags
    kl_in_reward: bool
    scales_by_centred: bool = False  # the standard deviation is that of the centred rewards


ESTIMATORS = {
    "grpo": Estimator(less_the_mean, "group", kl_in_reward=False),
    "rloo": Estimator(less_the_mean_of_the_others, "none", kl_in_reward=True),
    "reinforce_plus_plus": Estimator(less_the_mean, "batch", kl_in_reward=True, scales_by_centred=True),
}

# For each --scale_rewards but gdpo, each group's divisor.
DIVISORS: dict[str, Callable[[Sequence[Values]], list[float]]] = {
    "group": lambda groups: [reward_spread(group) + STD_OFFSET for group in groups],
    "batch": lambda groups: [reward_spread(chain(*groups)) + STD_OFFSET] * len(groups),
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
        standardised = [_divided(less_the_mean(column), reward_spread(column) + offset) for column in columns]
        for score, row in zip(group, zip(*standardised, strict=True), strict=True):
            weighted = sum(weight * value for weight, value in zip(weights, row, strict=True))
            sums.append(None if score.total is None else weighted)
    # Their mean is 0 already, and taking it off would only add rounding errors to the flat groups.
    return _divided(sums, reward_spread(sums) + offset)


def _divided(values: Values, divisor: float) -> list[float]:
    return [(value or 0.0) / divisor for value in values]
