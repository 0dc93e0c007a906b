"""The charts of logging.jsonl."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import batched
from math import ceil
from statistics import fmean
from typing import Any

from hybrid_grpo.reporting.report.lines import Line, number

type Points = list[tuple[float, float]]  # steps and values

MOST_POINTS, MOST_SERIES = 600, 12
# By title: the keys that it draws, as patterns, each with its label. An evaluation's key starts with eval_.
CHARTS = {
    "Reward": {"reward": "training", "eval_reward": "evaluation"},
    "Each reward": {"rewards/(.+)/mean": r"\1", "eval_rewards/(.+)/mean": r"\1, evaluation"},
    "Reward by dataset": {"datasets/(.+)/reward": r"\1", "eval_datasets/(.+)/reward": r"\1, evaluation"},
    "Evaluation's pass rate": {r"eval_(pass@\d+)": r"\1"},
    "KL from the reference": {"kl": "kl"},
    "Completion length, tokens": {
        "completions/mean_length": "mean",
        "completions/max_length": "longest",
        "eval_completions/mean_length": "evaluation",
    },
    "Entropy": {"entropy": "entropy"},
    "Flat and truncated, share": {"frac_reward_zero_std": "flat groups", "completions/clipped_ratio": "truncated"},
    "Gradient norm": {"grad_norm": "before clipping"},
    "Sampler's gap to the trainer": {"rollout/logprob_gap": "log-probability"},
}
TIMES = {"time/(?!step$)(.+)": r"\1"}


class Curves:
    def __init__(self, lines: Iterable[Line]) -> None:
        self._by_key: defaultdict[str, dict[float, float]] = defaultdict(dict)  # a step that was done again counts once
        for line in lines:
            for key, value in line.items():
                if (found := number(value)) is not None:
                    self._by_key[key][line["step"]] = found

    def points(self, key: str) -> Points:
        return sorted(self._by_key.get(key, {}).items())

    def charts(self) -> list[dict[str, Any]]:
        charts = {title: self._series(patterns) for title, patterns in CHARTS.items()}
        for title in ("Each reward", "Reward by dataset"):  # with one of them, they repeat the first chart
            if len({series["label"].removesuffix(", evaluation") for series in charts[title]}) < 2:
                del charts[title]
        return [{"title": title, "series": series[:MOST_SERIES]} for title, series in charts.items() if series]

    def times(self) -> list[dict[str, Any]]:
        """Seconds a step, by phase, the longest first. Every phase has a point at every logged step."""
        steps = [step for step, _ in self.points("time/step")]
        phases = sorted(self._matches(TIMES), key=lambda phase: -sum(self._by_key[phase[0]].values()))
        return [
            {"label": label, "points": _thinned([(step, self._by_key[key].get(step, 0)) for step in steps])}
            for key, label in phases[:MOST_SERIES]
        ]

    def left_out(self) -> list[str]:
        logged = len(self.points("step"))
        notes = [f"The log has {logged:,} steps, so a point of a curve is the mean of several."] * (
            logged > MOST_POINTS
        )
        crowded = [title for title, patterns in CHARTS.items() if len(self._matches(patterns)) > MOST_SERIES]
        return notes + [f'"{title}" shows its first {MOST_SERIES} curves.' for title in crowded]

    def _series(self, patterns: dict[str, str]) -> list[dict[str, Any]]:
        return [
            {"label": label, "points": _thinned(self.points(key)), "evaluation": key.startswith("eval_")}
            for key, label in self._matches(patterns)
        ]

    def _matches(self, patterns: dict[str, str]) -> list[tuple[str, str]]:
        found = ((re.fullmatch(pattern, key), label) for pattern, label in patterns.items() for key in self._by_key)
        return [(match[0], match.expand(label)) for match, label in found if match]


def _thinned(points: Points) -> list[tuple[float, float | None]]:
    runs = batched(points, ceil(len(points) / MOST_POINTS) or 1)
    return [(run[-1][0], number(fmean(value for _, value in run))) for run in runs]
