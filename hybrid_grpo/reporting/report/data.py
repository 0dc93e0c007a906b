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

type Line = dict[str, Any]  # of a JSONL file
type Points = list[tuple[float, float]]  # steps and values
type PageData = dict[str, Any]  # JSON for the page's script

MAX_POINTS, MAX_SERIES = 600, 12
MAX_GROUPS, MAX_CHARACTERS = 500, 8000


MAX_FULL_READ_BYTES = 64 * 2**20  # of a larger file, only evenly spaced samples are read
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
    "Zero variance and truncation, fraction": {
        "frac_reward_zero_std": "zero-variance groups",
        "completions/clipped_ratio": "truncated",
    },
    "Gradient norm": {"grad_norm": "before clipping"},
    "Sampler's gap to the trainer": {"rollout/logprob_gap": "log-probability"},
}
TIMES = {"time/(?!step$)(.+)": r"\1"}


class Reader:
    """Reads JSONL files, and remembers which of them are damaged."""

    def __init__(self) -> None:
        self.damaged: set[str] = set()  # the files that had a complete but unreadable line

    def lines(self, path: Path) -> Iterator[Line]:
        if path.is_file():
            with path.open("rb") as file:
                yield from self.parse(file, path.name)

    def parse(self, texts: Iterable[bytes], name: str) -> Iterator[Line]:
        """Yield the objects that have a step. A half-written last line is skipped, and doesn't count as damage."""
        for text in texts:
            try:
                line = json.loads(text, parse_constant=lambda _: None)
            except (ValueError, RecursionError):
                line = None
            if isinstance(line, dict) and to_number(line.get("step")) is not None:
                yield line
            elif text.endswith(b"\n") and text.strip():
                self.damaged.add(name)


def to_number(value: object) -> float | None:
    """Return an int as it is, a finite float rounded to six digits, and None for anything else."""
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value if isinstance(value, int) else None


def subsample[T](items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` evenly spaced items, including the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[-1 - round(index * (len(items) - 1) / max(count - 1, 1))] for index in reversed(range(count))]


class Curves:
    """The logged metrics, as series for the charts."""

    def __init__(self, lines: Iterable[Line]) -> None:
        self._by_key: defaultdict[str, dict[float, float]] = defaultdict(dict)  # a step that was done again counts once
        for line in lines:
            for key, value in line.items():
                if (found := to_number(value)) is not None:
                    self._by_key[key][line["step"]] = found

    def points(self, key: str) -> Points:
        return sorted(self._by_key.get(key, {}).items())

    def charts(self) -> list[dict[str, Any]]:
        charts = {title: self._series(patterns) for title, patterns in CHARTS.items()}
        for title in ("Each reward", "Reward by dataset"):  # with one of them, they repeat the first chart
            if len({series["label"].removesuffix(", evaluation") for series in charts[title]}) < 2:
                del charts[title]
        return [{"title": title, "series": series[:MAX_SERIES]} for title, series in charts.items() if series]

    def times(self) -> list[dict[str, Any]]:
        """Return each phase's seconds per step, the longest first. Every phase has a point at every logged step."""
        steps = [step for step, _ in self.points("time/step")]
        phases = sorted(self._matches(TIMES), key=lambda phase: -sum(self._by_key[phase[0]].values()))
        return [
            {"label": label, "points": _downsample([(step, self._by_key[key].get(step, 0)) for step in steps])}
            for key, label in phases[:MAX_SERIES]
        ]

    def omissions(self) -> list[str]:
        """Return notes that tell the reader what the charts don't show."""
        notes = []
        logged = len(self.points("step"))
        if logged > MAX_POINTS:
            notes.append(f"The log has {logged:,} steps, so a point of a curve is the mean of several.")
        for title, patterns in CHARTS.items():
            if len(self._matches(patterns)) > MAX_SERIES:
                notes.append(f'"{title}" shows its first {MAX_SERIES} curves.')
        return notes

    def _series(self, patterns: dict[str, str]) -> list[dict[str, Any]]:
        return [
            {"label": label, "points": _downsample(self.points(key)), "evaluation": key.startswith("eval_")}
            for key, label in self._matches(patterns)
        ]

    def _matches(self, patterns: dict[str, str]) -> list[tuple[str, str]]:
        found = ((re.fullmatch(pattern, key), label) for pattern, label in patterns.items() for key in self._by_key)
        return [(match[0], match.expand(label)) for match, label in found if match]


def _downsample(points: Points) -> list[tuple[float, float | None]]:
    runs = batched(points, ceil(len(points) / MAX_POINTS) or 1)
    return [(run[-1][0], to_number(fmean(value for _, value in run))) for run in runs]


@dataclass(frozen=True)
class GroupFile:
    """How to read one kind of file of completions, and how many bytes of the page it may fill."""

    noun: str
    page_bytes: int
    groups: Callable[[Iterable[Line]], Iterator[PageData]]


def read_groups(path: Path, kind: GroupFile, reader: Reader) -> tuple[list[PageData], list[str]]:
    """Return the groups to show, and notes that say what was omitted."""
    size = path.stat().st_size if path.is_file() else 0
    read_fully = size <= MAX_FULL_READ_BYTES
    found = list(kind.groups(reader.lines(path)) if read_fully else _sample_groups(path, size, kind, reader))
    kept = subsample(found, MAX_GROUPS)
    while (taken := len(as_script_data(kept))) > kind.page_bytes:
        kept = subsample(kept, min(len(kept) * kind.page_bytes // taken or 1, len(kept) - 1))
    if read_fully and len(kept) == len(found):
        return kept, []
    total = f"{len(found):,} in" if read_fully else f"{size / 2**20:,.0f} MiB of"
    return kept, [f"{len(kept):,} {kind.noun} are shown, spread evenly over the {total} {path.name}."]


def as_script_data(value: object) -> str:
    """Encode JSON for a <script> element, so that no text in it can close the element or open a comment."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")


def _sample_groups(path: Path, size: int, kind: GroupFile, reader: Reader) -> Iterator[PageData]:
    """Yield the first complete group after each of some evenly spaced byte offsets."""
    seen = None
    with path.open("rb") as file:
        for offset in range(0, size, size // MAX_GROUPS + 1):
            file.seek(offset)
            skipped = 1 if offset else 0  # a part of a line, and then a part of a group
            lines = reader.parse(islice(file, skipped, None), path.name)
            group = next(islice(kind.groups(lines), skipped, None), None)
            if group and group != seen:
                yield (seen := group)


def _training_groups(lines: Iterable[Line]) -> Iterator[PageData]:
    for _, members in groupby(lines, key=lambda line: (line["step"], line.get("group"))):
        group = list(members)
        yield _heading(group[0]) | {"completions": [_completion(line, line.get("completion"), line) for line in group]}


def _evaluation_rows(lines: Iterable[Line]) -> Iterator[PageData]:
    for line in lines:
        completions = [_completion(each, each.get("text"), line) for each in _objects(line.get("completions"))]
        yield _heading(line) | {"evaluation": True, "completions": completions}


TRAINING = GroupFile("groups", 6 * 2**20, _training_groups)
EVALUATION = GroupFile("rows of evaluations", 2 * 2**20, _evaluation_rows)


def _heading(line: Line) -> PageData:
    where = f"row {line.get('row')} of {line.get('dataset')}"
    return {"step": line["step"], "where": shorten(where), "prompt": shorten(line.get("prompt", ""))}


def _completion(line: Line, text: object, group: Line) -> PageData:
    rewards, ids, mask = line.get("rewards"), line.get("completion_ids"), line.get("loss_mask")
    return {
        "parts": _turns(line, str(group.get("prompt", ""))) or [{"text": shorten(text or "")}],
        "reward": to_number(line.get("reward")),
        "advantage": to_number(line.get("advantage")),
        "rewards": {name: to_number(value) for name, value in rewards.items()} if isinstance(rewards, dict) else {},
        "truncated": line.get("finish_reason") == "length",
        "tokens": len(ids) if isinstance(ids, list) else None,
        "masked": mask.count(0) if isinstance(mask, list) else 0,
    }


def _turns(line: Line, prompt: str) -> list[PageData]:
    """Return an episode's messages after those of its prompt. Only the assistant's have a loss."""
    messages = [(str(each.get("role")), str(each.get("content") or "")) for each in _objects(line.get("messages"))]
    start = position = 0
    for index, (role, text) in enumerate(messages):
        if (position := prompt.find(text.strip(), position)) < 0:
            break
        position += len(text.strip())
        start = start if role == "assistant" else index + 1
    later = dropwhile(lambda message: message[0] != "assistant", messages[start:])
    return [{"role": role, "text": shorten(text), "masked": role != "assistant"} for role, text in later]


def _objects(value: object) -> list[Line]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def shorten(value: object) -> str:
    """Shorten a long text in the middle, because the answer is usually at the end."""
    text, half = str(value), MAX_CHARACTERS // 2
    if len(text) <= MAX_CHARACTERS:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
