"""What a step's rewards and completions looked like."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from statistics import fmean

from hybrid_grpo.algorithm.advantages import reward_spread
from hybrid_grpo.runtime.records import Metrics, Sample


def batch_metrics(batch: Sequence[Sample]) -> Metrics:
    """A reward that applied to no completion has no mean, and is left out."""
    groups = groupby(batch, key=lambda sample: sample.group)
    spreads = [reward_spread(sample.score.total for sample in members) for _, members in groups]
    means = {
        "reward": _mean(sample.score.total for sample in batch),
        "reward_std": fmean(spreads),
        "frac_reward_zero_std": fmean(spread == 0 for spread in spreads),
        **{
            f"rewards/{name}/mean": _mean(sample.score.rewards[name] for sample in batch)
            for name in batch[0].score.rewards
        },
        "completions/mean_length": fmean(len(sample.completion.ids) for sample in batch),
        "completions/clipped_ratio": fmean(sample.completion.finish_reason == "length" for sample in batch),
    }
    return {name: mean for name, mean in means.items() if mean is not None}


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
