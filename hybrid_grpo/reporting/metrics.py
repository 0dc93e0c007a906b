"""Metrics of scored groups, for training and for evaluation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import comb
from statistics import fmean
from typing import Any

from hybrid_grpo.algorithm.advantages import present, reward_std
from hybrid_grpo.config.algorithm import EvaluationSettings
from hybrid_grpo.records import Metrics, Score, ScoredGroup


def group_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    """A reward that applied to no completion has no mean, and is left out."""
    scores = [score for group in groups for score in group.scores]
    completions = [completion for group in groups for completion in group.group.completions]
    spreads = [reward_std(score.total for score in group.scores) for group in groups]
    lengths = [completion.length for completion in completions]
    metrics = _mean("reward", (score.total for score in scores))
    metrics |= {"reward_std": fmean(spreads), "frac_reward_zero_std": fmean(spread == 0 for spread in spreads)}
    for name in scores[0].rewards:
        if values := present(score.rewards[name] for score in scores):
            metrics |= {f"rewards/{name}/mean": fmean(values), f"rewards/{name}/std": reward_std(values)}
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


@dataclass(frozen=True)
class RowResult:
    dataset: str
    row: int
    metrics: Metrics  # over its completions; one that has no value is left out
    texts: Mapping[str, Any]  # the prompt and the completions

    @classmethod
    def of(cls, scored: ScoredGroup, settings: EvaluationSettings) -> "RowResult":
        prompt, completions, scores = scored.group.prompt, scored.group.completions, scored.scores
        values = [
            {
                "reward": score.total,
                **{f"rewards/{name}/mean": value for name, value in score.rewards.items()},
                "completions/mean_length": completion.length,
                "completions/clipped_ratio": completion.finish_reason == "length",
                **({"episodes/mean_turns": completion.trajectory.infos["num_turns"]} if completion.trajectory else {}),
            }
            for completion, score in zip(completions, scores, strict=True)
        ]
        lines = [
            {
                "text": one.text,
                **(one.trajectory.logged if one.trajectory else {}),
                "finish_reason": one.finish_reason,
                "rewards": dict(score.rewards),
                "reward": score.total,
            }
            for one, score in zip(completions, scores, strict=True)
        ]
        texts = {"prompt": prompt.text, "completions": lines}
        return cls(prompt.dataset, prompt.row, means(values) | _passes(scores, settings), texts)

    def line(self, with_texts: bool) -> dict[str, Any]:
        return {"dataset": self.dataset, "row": self.row, **self.metrics, **(self.texts if with_texts else {})}


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass. It is unbiased for any k."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def overall(rows: Sequence[RowResult]) -> Metrics:
    """Every row weighs the same."""
    return {"rows": len(rows), **means(row.metrics for row in rows)}


def by_dataset(rows: Sequence[RowResult]) -> dict[str, Metrics]:
    names = dict.fromkeys(row.dataset for row in rows)
    return {name: overall([row for row in rows if row.dataset == name]) for name in names}


def dataset_keys(metrics: Mapping[str, Metrics]) -> Metrics:
    return {f"datasets/{dataset}/{name}": value for dataset, own in metrics.items() for name, value in own.items()}


def means(records: Iterable[Mapping[str, float | None]]) -> Metrics:
    """Each name's mean over the records that have a value for it."""
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            if value is not None:
                values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}


def headline(metrics: Metrics) -> str:
    shown = [name for name in metrics if name == "reward" or name.startswith("pass@")]
    return "  ".join([f"rows {metrics['rows']:,}", *(f"{name} {metrics[name]:.4g}" for name in shown)])


def _passes(scores: Sequence[Score], settings: EvaluationSettings) -> Metrics:
    """A completion that got no score is not a failure: it is left out, and so is a k over the number that remain."""
    name = settings.eval_pass_reward
    values = [score.total if name is None else score.rewards[name] for score in scores]
    passed = [value >= settings.eval_pass_threshold for value in values if value is not None]
    sizes = sorted({*(2**power for power in range(len(scores).bit_length())), len(scores)})
    return {f"pass@{k}": pass_at_k(len(passed), sum(passed), k) for k in sizes if k <= len(passed)}
