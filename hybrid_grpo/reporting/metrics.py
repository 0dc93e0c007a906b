"""Metrics of scored groups, for training and for evaluation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import comb
from statistics import fmean
from typing import Any

from hybrid_grpo.algorithm.advantages import drop_none, reward_std
from hybrid_grpo.config.algorithm import EvaluationSettings
from hybrid_grpo.records import Completion, Metrics, Score, ScoredGroup


def group_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    """Return the reward and length metrics of some groups. A reward that scored nothing has no mean."""
    scores = [score for group in groups for score in group.scores]
    completions = [completion for group in groups for completion in group.group.completions]
    stds = [reward_std(score.total for score in group.scores) for group in groups]
    lengths = [completion.length for completion in completions]
    metrics = _mean("reward", (score.total for score in scores))
    metrics |= {"reward_std": fmean(stds), "frac_reward_zero_std": fmean(spread == 0 for spread in stds)}
    for name in scores[0].rewards:
        values = drop_none(score.rewards[name] for score in scores)
        metrics[f"rewards/{name}/unscored_ratio"] = 1 - len(values) / len(scores)
        if values:
            metrics |= {f"rewards/{name}/mean": fmean(values), f"rewards/{name}/std": reward_std(values)}
    if infos := [completion.trajectory.infos for completion in completions if completion.trajectory]:
        metrics["episodes/mean_turns"] = fmean(info["num_turns"] for info in infos)
        metrics["episodes/timeout_ratio"] = fmean(bool(info.get("timed_out")) for info in infos)
    return (
        metrics
        | _tool_metrics(completions)
        | {
            "completions/mean_length": fmean(lengths),
            "completions/min_length": min(lengths),
            "completions/max_length": max(lengths),
            "completions/clipped_ratio": fmean(completion.finish_reason == "length" for completion in completions),
        }
    )


def dataset_metrics(groups: Sequence[ScoredGroup]) -> Metrics:
    """Return `group_metrics` separately for each dataset, under datasets/<name>/."""
    return {
        f"datasets/{dataset}/{name}": value
        for dataset in sorted({group.group.prompt.dataset for group in groups})
        for name, value in group_metrics([group for group in groups if group.group.prompt.dataset == dataset]).items()
    }


def rewards_by_data_source(groups: Sequence[ScoredGroup]) -> Metrics:
    """Return the mean rewards for each value of the column data_source, under data_source/<value>/."""
    return mean_by_name(
        {f"data_source/{source}/{name}": value for name, value in _reward_values(score).items()}
        for group in groups
        for score in group.scores
        if (source := score.extras.get("data_source")) is not None
    )


def _reward_values(score: Score) -> dict[str, float | None]:
    return {"reward": score.total, **{f"rewards/{name}/mean": value for name, value in score.rewards.items()}}


def _tool_metrics(completions: Sequence[Completion]) -> Metrics:
    """Return the tool calls per episode, and the share of them that failed. Empty unless the episodes have tools."""
    infos = [completion.trajectory.infos for completion in completions if completion.trajectory]
    if not any("num_tool_failures" in info for info in infos):
        return {}
    calls, failures = (sum(info.get(key, 0) for info in infos) for key in ("num_tool_calls", "num_tool_failures"))
    return {"tools/call_frequency": calls / len(infos), "tools/failure_frequency": failures / max(calls, 1)}


def _mean(name: str, values: Iterable[float | None]) -> Metrics:
    scored = drop_none(values)
    return {name: fmean(scored)} if scored else {}


@dataclass(frozen=True)
class RowResult:
    """The evaluation result of one dataset row."""

    dataset: str
    row: int
    metrics: Metrics  # means over the completions that have a value
    texts: Mapping[str, Any]  # the prompt, the gold answer and the completions
    data_source: str | None = None

    @classmethod
    def of(cls, scored: ScoredGroup, settings: EvaluationSettings) -> "RowResult":
        prompt, completions, scores = scored.group.prompt, scored.group.completions, scored.scores
        values = [
            {
                **_reward_values(score),
                **{f"rewards/{name}/unscored_ratio": value is None for name, value in score.rewards.items()},
                "completions/mean_length": completion.length,
                "completions/clipped_ratio": completion.finish_reason == "length",
                **({"episodes/mean_turns": completion.trajectory.infos["num_turns"]} if completion.trajectory else {}),
            }
            for completion, score in zip(completions, scores, strict=True)
        ]
        lines = [
            {
                "text": completion.text,
                **(completion.trajectory.logged if completion.trajectory else {}),
                "finish_reason": completion.finish_reason,
                "rewards": dict(score.rewards),
                "reward": score.total,
                **_extras(score, "reward_outputs"),
            }
            for completion, score in zip(completions, scores, strict=True)
        ]
        texts = {"prompt": prompt.text, **_extras(scores[0], "gold"), "completions": lines}
        metrics = mean_by_name(values) | _tool_metrics(completions) | _pass_metrics(scores, settings)
        return cls(prompt.dataset, prompt.row, metrics, texts, scores[0].extras.get("data_source"))

    def line(self, with_texts: bool) -> dict[str, Any]:
        """Return the row as one line of a JSONL file."""
        source = {} if self.data_source is None else {"data_source": self.data_source}
        return {
            "dataset": self.dataset,
            "row": self.row,
            **source,
            **self.metrics,
            **(self.texts if with_texts else {}),
        }


def _extras(score: Score, name: str) -> dict[str, Any]:
    return {name: score.extras[name]} if name in score.extras else {}


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """Return the unbiased estimate of pass@k: the chance that k samples, drawn without replacement, include a pass."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def mean_over_rows(rows: Sequence[RowResult]) -> Metrics:
    """Return the mean of each metric over the rows, which all have the same weight."""
    return {"rows": len(rows), **mean_by_name(row.metrics for row in rows)}


def by_dataset(rows: Sequence[RowResult]) -> dict[str, Metrics]:
    """Return `mean_over_rows` separately for each dataset."""
    names = dict.fromkeys(row.dataset for row in rows)
    return {name: mean_over_rows([row for row in rows if row.dataset == name]) for name in names}


def data_source_metrics(rows: Sequence[RowResult]) -> Metrics:
    """Return the rewards and pass rates for each value of the column data_source, under data_source/<value>/."""
    return mean_by_name(
        {
            f"data_source/{row.data_source}/{name}": value
            for name, value in row.metrics.items()
            if name.startswith(("reward", "pass@")) and not name.endswith("/unscored_ratio")
        }
        for row in rows
        if row.data_source is not None
    )


def flatten_by_dataset(metrics: Mapping[str, Metrics]) -> Metrics:
    """Flatten each dataset's metrics into keys of the form datasets/<dataset>/<metric>."""
    return {f"datasets/{dataset}/{name}": value for dataset, own in metrics.items() for name, value in own.items()}


def mean_by_name(records: Iterable[Mapping[str, float | None]]) -> Metrics:
    """Return each name's mean over the records that have a value for it."""
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            if value is not None:
                values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}


def format_headline(metrics: Metrics) -> str:
    """Format the number of rows, the reward and the pass rates as one line."""
    shown = [name for name in metrics if name == "reward" or name.startswith("pass@")]
    return "  ".join([f"rows {metrics['rows']:,}", *(f"{name} {metrics[name]:.4g}" for name in shown)])


def _pass_metrics(scores: Sequence[Score], settings: EvaluationSettings) -> Metrics:
    """Return pass@k for the powers of two and for the number of completions.

    A completion with no score is excluded, not counted as a failure. Any k above the number that remain is omitted.
    """
    values = [_pass_value(score, settings.eval_pass_reward) for score in scores]
    passed = [value >= settings.eval_pass_threshold for value in values if value is not None]
    sizes = sorted({*(2**power for power in range(len(scores).bit_length())), len(scores)})
    return {f"pass@{k}": pass_at_k(len(passed), sum(passed), k) for k in sizes if k <= len(passed)}


def _pass_value(score: Score, name: str | None) -> float | None:
    """Return the value that --eval_pass_reward names: the total, a reward, or as REWARD/KEY a key of its dict."""
    if name is None or name in score.rewards:
        return score.total if name is None else score.rewards[name]
    reward, _, key = name.rpartition("/")
    outputs = score.extras.get("reward_outputs", {}).get(reward, {})
    if "failure" in outputs and key not in outputs:  # as with a timeout: the score is 0, or is left out
        return score.rewards[reward]
    value = score.rewards[reward] if key == "score" else outputs.get(key)
    return value if isinstance(value, int | float) else None
