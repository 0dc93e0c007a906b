"""What some groups' rewards and completions looked like."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from hybrid_grpo.algorithm.advantages import present, reward_spread
from hybrid_grpo.runtime.records import Metrics, ScoredGroup


def group_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    """A reward that applied to no completion has no mean, and is left out."""
    scores = [score for group in groups for score in group.scores]
    completions = [completion for group in groups for completion in group.group.completions]
    spreads = [reward_spread(score.total for score in group.scores) for group in groups]
    lengths = [completion.length for completion in completions]
    metrics = _mean("reward", (score.total for score in scores))
    metrics |= {"reward_std": fmean(spreads), "frac_reward_zero_std": fmean(spread == 0 for spread in spreads)}
    for name in scores[0].rewards:
        if values := present(score.rewards[name] for score in scores):
            metrics |= {f"rewards/{name}/mean": fmean(values), f"rewards/{name}/std": reward_spread(values)}
    if infos := [completion.trajectory.infos for completion in completions if completion.trajectory]:
        metrics["episodes/mean_turns"] = fmean(each["num_turns"] for each in infos)
        metrics["episodes/timeout_ratio"] = fmean(bool(each.get("timed_out")) for each in infos)
    return metrics | {
        "completions/mean_length": fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(completion.finish_reason == "length" for completion in completions),
    }


def dataset_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    """The same for each dataset that has a group among them."""
    return {
        f"datasets/{dataset}/{name}": value
        for dataset in sorted({group.group.prompt.dataset for group in groups})
        for name, value in group_metrics([group for group in groups if group.group.prompt.dataset == dataset]).items()
    }


def _mean(name: str, values: Iterable[float | None]) -> Metrics:
    scored = present(values)
    return {name: fmean(scored)} if scored else {}
