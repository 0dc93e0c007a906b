"""Turns the lines of logging.jsonl into the report's curves, and chooses the charts."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import batched
from math import ceil
from statistics import fmean

from hybrid_grpo.reporting.report.data import Line, PageData, to_number

type Point = tuple[float | None, ...]  # a step and a value; for a mean of several, also their lowest and highest

MAX_POINTS, MAX_SERIES, MAX_METRICS = 400, 12, 200
EVALUATION = ", evaluation"
# By title: the keys that it draws, as patterns, each with its label. An evaluation's key starts with eval_.
CHARTS = {
    "Reward": {"reward": "training", "eval_reward": "evaluation"},
    "Each reward": {"rewards/(.+)/mean": r"\1", "eval_rewards/(.+)/mean": rf"\1{EVALUATION}"},
    "Reward by dataset": {"datasets/(.+)/reward": r"\1", "eval_datasets/(.+)/reward": rf"\1{EVALUATION}"},
    "Reward by data source": {
        "data_source/(.+)/reward": r"\1",
        "eval_data_source/(.+)/reward": rf"\1{EVALUATION}",
    },
    "Evaluation's pass rate": {r"eval_(pass@\d+)": r"\1"},
    "pass@1 by data source": {"eval_data_source/(.+)/pass@1": r"\1"},
    "Completions with no score, fraction": {"rewards/(.+)/unscored_ratio": r"\1"},
    "KL from the reference": {"kl": "kl"},
    "Completion length, tokens": {
        "completions/mean_length": "mean",
        "completions/max_length": "longest",
        "eval_completions/mean_length": "evaluation",
    },
    "Entropy": {"entropy": "entropy"},
    "Zero variance and truncation, fraction": {
        "frac_reward_zero_std": "zero-variance groups",
        "completions/clipped_ratio": "truncated",
    },
    "Gradient norm": {"grad_norm": "before clipping"},
    "Sampler's gap to the trainer": {"rollout/logprob_gap": "log-probability"},
}
# With one reward, dataset or source, these would repeat another chart.
BREAKDOWNS = ("Each reward", "Reward by dataset", "Reward by data source", "pass@1 by data source")
SHOWN_UNLESS_ZERO = "Completions with no score, fraction"
TIMES = {"time/(?!step$)(.+)": r"\1"}


class Curves:
    """The logged metrics, as series for the charts."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._by_key: defaultdict[str, dict[float, float]] = defaultdict(dict)  # a step that was done again counts once
        for line in lines:
            for key, value in line.items():
                if (found := to_number(value)) is not None:
                    self._by_key[key][line["step"]] = found

    def points(self, key: str) -> list[tuple[float, float]]:
        return sorted(self._by_key.get(key, {}).items())

    def metrics(self) -> dict[str, list[Point]]:
        """Return the curves by their keys: all that the charts draw, and others while there is room."""
        drawn = [series["key"] for chart in self.charts() for series in chart["series"]]
        keys = dict.fromkeys([*drawn, *sorted(self._by_key.keys() - {"step"}, key=lambda key: (key.count("/"), key))])
        return {key: _downsample(self.points(key), self._by_key.get(f"{key}_max", {})) for key in [*keys][:MAX_METRICS]}

    def charts(self) -> list[PageData]:
        charts = []
        for title, patterns in CHARTS.items():
            found = self._matches(patterns)
            names = list(dict.fromkeys(label.removesuffix(EVALUATION) for _, label in found))
            if title in BREAKDOWNS:
                names.sort()  # so that a source has the same colour in each chart
            if title == SHOWN_UNLESS_ZERO and not any(any(self._by_key[key].values()) for key, _ in found):
                continue
            if len(names) >= (2 if title in BREAKDOWNS else 1):
                series: list[PageData] = [
                    {"key": key, "label": label, "colour": names.index(label.removesuffix(EVALUATION))}
                    for key, label in found
                ]
                charts.append({"title": title, "series": sorted(series, key=lambda each: each["colour"])[:MAX_SERIES]})
        return charts

    def times(self) -> list[PageData]:
        """Return each phase's seconds per step, the longest first. Every phase has a point at every logged step."""
        steps = [step for step, _ in self.points("time/step")]
        phases = sorted(self._matches(TIMES), key=lambda phase: -sum(self._by_key[phase[0]].values()))
        return [
            {"label": label, "points": _downsample([(step, self._by_key[key].get(step, 0)) for step in steps], {})}
            for key, label in phases[:MAX_SERIES]
        ]

    def omissions(self) -> list[str]:
        """Return notes that tell the reader what the charts don't show."""
        notes = []
        if (logged := len(self.points("step"))) > MAX_POINTS:
            notes.append(f"The log has {logged:,} steps, so a line shows means of several, and its band their range.")
        for title, patterns in CHARTS.items():
            if len(self._matches(patterns)) > MAX_SERIES:
                notes.append(f'"{title}" shows its first {MAX_SERIES} curves.')
        if (metrics := len(self._by_key) - 1) > MAX_METRICS:
            notes.append(f"{MAX_METRICS} of the {metrics:,} metrics can be shown.")
        return notes

    def _matches(self, patterns: dict[str, str]) -> list[tuple[str, str]]:
        found = ((re.fullmatch(pattern, key), label) for pattern, label in patterns.items() for key in self._by_key)
        return [(match[0], match.expand(label)) for match, label in found if match]


def _downsample(points: list[tuple[float, float]], peaks: dict[float, float]) -> list[Point]:
    """Merge neighbours into at most MAX_POINTS points. `peaks` has, by step, the highest value that a line averaged."""
    merged: list[Point] = []
    for run in batched(points, ceil(len(points) / MAX_POINTS) or 1):
        low, high = min(value for _, value in run), max(peaks.get(step, value) for step, value in run)
        mean = to_number(fmean(value for _, value in run))
        merged.append((run[-1][0], mean) if low == high else (run[-1][0], mean, low, high))
    return merged
