"""How much better each completion did than the others of its prompt."""

from collections.abc import Iterable, Sequence
from statistics import fmean, stdev

from hybrid_grpo.runtime.records import Sample, ScoredGroup

STD_OFFSET = 1e-4


def reward_spread(rewards: Iterable[float | None]) -> float:
    """The unbiased standard deviation of the rewards that exist. Exactly 0 where they are all equal."""
    scored = [reward for reward in rewards if reward is not None]
    return stdev(scored) if len(set(scored)) > 1 else 0.0


def group_advantages(rewards: Sequence[float | None]) -> list[float]:
    """A completion with no reward stays out of the group's statistics and gets 0."""
    spread = reward_spread(rewards)
    if spread == 0:
        return [0.0] * len(rewards)
    mean = fmean(reward for reward in rewards if reward is not None)
    return [0.0 if reward is None else (reward - mean) / (spread + STD_OFFSET) for reward in rewards]


def with_advantages(groups: Iterable[ScoredGroup]) -> list[Sample]:
    """A step's batch, in the order of its groups' ids."""
    return [
        Sample(scored.group.id, scored.group.prompt, completion, score, advantage)
        for scored in sorted(groups, key=lambda scored: scored.group.id)
        for completion, score, advantage in zip(
            scored.group.completions,
            scored.scores,
            group_advantages([score.total for score in scored.scores]),
            strict=True,
        )
    ]
