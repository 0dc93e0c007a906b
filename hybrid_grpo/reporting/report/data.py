"""Reads the curves and the groups of completions that the report shows, from a run that may still be writing."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, dropwhile, groupby, islice
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

type Line = dict[str, Any]


class Reader:
    def __init__(self) -> None:
        self.damaged: set[str] = set()  # the files that had a whole line which made no sense

    def lines(self, path: Path) -> Iterator[Line]:
        if path.is_file():
            with path.open("rb") as file:
                yield from self.parsed(file, path.name)

    def parsed(self, texts: Iterable[bytes], name: str) -> Iterator[Line]:
        """Only objects with a step. A last line that is half written is passed over in silence."""
        for text in texts:
            try:
                line = json.loads(text, parse_constant=lambda _: None)
            except (ValueError, RecursionError):
                line = None
            if isinstance(line, dict) and number(line.get("step")) is not None:
                yield line
            elif text.endswith(b"\n") and text.strip():
                self.damaged.add(name)


def number(value: object) -> float | None:
    """To six figures, unless it is whole."""
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value if isinstance(value, int) else None


def spread_out[T](items: Sequence[T], count: int) -> list[T]:
    """At most `count`, evenly spaced, with the last and the first."""
    if len(items) <= count:
        return list(items)
    return [items[-1 - round(index * (len(items) - 1) / max(count - 1, 1))] for index in reversed(range(count))]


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


type Shown = dict[str, Any]

READ_WHOLE_BYTES = 64 * 2**20  # of a larger file, only the places that are sampled are read
MOST_GROUPS, MOST_CHARACTERS = 500, 8000


@dataclass(frozen=True)
class Kind:
    noun: str
    page_bytes: int
    groups: Callable[[Iterable[Line]], Iterator[Shown]]


def read_groups(path: Path, kind: Kind, reader: Reader) -> tuple[list[Shown], list[str]]:
    """And what was left out, in words."""
    size = path.stat().st_size if path.is_file() else 0
    is_whole = size <= READ_WHOLE_BYTES
    found = list(kind.groups(reader.lines(path)) if is_whole else _sampled(path, size, kind, reader))
    kept = spread_out(found, MOST_GROUPS)
    while (taken := len(as_script_data(kept))) > kind.page_bytes:
        kept = spread_out(kept, min(len(kept) * kind.page_bytes // taken or 1, len(kept) - 1))
    if is_whole and len(kept) == len(found):
        return kept, []
    whole = f"{len(found):,} in" if is_whole else f"{size / 2**20:,.0f} MiB of"
    return kept, [f"{len(kept):,} {kind.noun} are shown, spread evenly over the {whole} {path.name}."]


def as_script_data(value: object) -> str:
    """JSON in which no text can end its element, or open a comment."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _sampled(path: Path, size: int, kind: Kind, reader: Reader) -> Iterator[Shown]:
    """The first whole group after each of some evenly spaced bytes."""
    seen = None
    with path.open("rb") as file:
        for offset in range(0, size, size // MOST_GROUPS + 1):
            file.seek(offset)
            skipped = 1 if offset else 0  # a part of a line, and then a part of a group
            lines = reader.parsed(islice(file, skipped, None), path.name)
            group = next(islice(kind.groups(lines), skipped, None), None)
            if group and group != seen:
                yield (seen := group)


def _training_groups(lines: Iterable[Line]) -> Iterator[Shown]:
    for _, members in groupby(lines, key=lambda line: (line["step"], line.get("group"))):
        group = list(members)
        yield _heading(group[0]) | {"completions": [_completion(line, line.get("completion"), line) for line in group]}


def _evaluation_rows(lines: Iterable[Line]) -> Iterator[Shown]:
    for line in lines:
        completions = [_completion(each, each.get("text"), line) for each in _objects(line.get("completions"))]
        yield _heading(line) | {"evaluation": True, "completions": completions}


TRAINING = Kind("groups", 6 * 2**20, _training_groups)
EVALUATION = Kind("rows of evaluations", 2 * 2**20, _evaluation_rows)


def _heading(line: Line) -> Shown:
    where = f"row {line.get('row')} of {line.get('dataset')}"
    return {"step": line["step"], "where": cut(where), "prompt": cut(line.get("prompt", ""))}


def _completion(line: Line, text: object, group: Line) -> Shown:
    rewards, ids, mask = line.get("rewards"), line.get("completion_ids"), line.get("loss_mask")
    return {
        "parts": _turns(line, str(group.get("prompt", ""))) or [{"text": cut(text or "")}],
        "reward": number(line.get("reward")),
        "advantage": number(line.get("advantage")),
        "rewards": {name: number(value) for name, value in rewards.items()} if isinstance(rewards, dict) else {},
        "truncated": line.get("finish_reason") == "length",
        "tokens": len(ids) if isinstance(ids, list) else None,
        "masked": mask.count(0) if isinstance(mask, list) else 0,
    }


def _turns(line: Line, prompt: str) -> list[Shown]:
    """An episode's messages after those of its prompt. Only the model's own have a loss."""
    messages = [(str(each.get("role")), str(each.get("content") or "")) for each in _objects(line.get("messages"))]
    start = position = 0
    for index, (role, text) in enumerate(messages):
        if (position := prompt.find(text.strip(), position)) < 0:
            break
        position += len(text.strip())
        start = start if role == "assistant" else index + 1
    later = dropwhile(lambda message: message[0] != "assistant", messages[start:])
    return [{"role": role, "text": cut(text), "masked": role != "assistant"} for role, text in later]


def _objects(value: object) -> list[Line]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def cut(value: object) -> str:
    """The end is kept too: that is where an answer stands."""
    text, half = str(value), MOST_CHARACTERS // 2
    if len(text) <= MOST_CHARACTERS:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
