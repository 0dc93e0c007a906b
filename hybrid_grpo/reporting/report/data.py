"""Reads the logs of a run that may still be writing, and picks the groups of completions that the report shows."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, groupby, islice
from pathlib import Path
from typing import Any

type Line = dict[str, Any]  # of a JSONL file
type PageData = dict[str, Any]  # JSON for the page's script

MAX_GROUPS, MAX_CHARACTERS = 500, 8000
MAX_FULL_READ_BYTES = 64 * 2**20  # of a larger file, only evenly spaced samples are read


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


@dataclass(frozen=True)
class GroupFile:
    """How to read one kind of file of completions, and how many bytes of the page it may fill."""

    noun: str
    page_bytes: int
    groups: Callable[[Iterable[Line]], Iterator[PageData]]


def read_groups(path: Path, kind: GroupFile, reader: Reader, runs: int) -> tuple[list[PageData], list[str]]:
    """Return the groups to show, and notes that say what was omitted. The `runs` of a page share its bytes."""
    room = kind.page_bytes // runs
    size = path.stat().st_size if path.is_file() else 0
    read_fully = size <= MAX_FULL_READ_BYTES
    found = list(kind.groups(reader.lines(path)) if read_fully else _sample_groups(path, size, kind, reader))
    kept = subsample(found, MAX_GROUPS)
    while kept and (taken := len(as_script_data(kept))) > room:
        kept = subsample(kept, min(len(kept) * room // taken or 1, len(kept) - 1))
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
    source, gold = line.get("data_source"), line.get("gold")
    return {
        "step": line["step"],
        "where": shorten(where if source is None else f"{source} · {where}"),
        "prompt": shorten(line.get("prompt", "")),
        "gold": None if gold is None else as_text(gold),
    }


def _completion(line: Line, text: object, group: Line) -> PageData:
    rewards, ids, mask = line.get("rewards"), line.get("completion_ids"), line.get("loss_mask")
    return {
        "parts": _turns(line, str(group.get("prompt", ""))) or [{"text": shorten(text or "")}],
        "reward": to_number(line.get("reward")),
        "advantage": to_number(line.get("advantage")),
        "rewards": {name: to_number(value) for name, value in rewards.items()} if isinstance(rewards, dict) else {},
        "outputs": _reward_outputs(line.get("reward_outputs")),
        "truncated": line.get("finish_reason") == "length",
        "tokens": len(ids) if isinstance(ids, list) else None,
        "masked": mask.count(0) if isinstance(mask, list) else 0,
    }


def _reward_outputs(by_reward: object) -> list[tuple[str, str]]:
    """Return what the rewards returned besides their scores, such as a judge's reasons, as labels and texts."""
    return [
        (shorten(f"{name} · {key}"), as_text(value))
        for name, outputs in (by_reward.items() if isinstance(by_reward, dict) else ())
        for key, value in (outputs.items() if isinstance(outputs, dict) else ())
    ]


def _turns(line: Line, prompt: str) -> list[PageData]:
    """Return an episode's messages after those of its prompt. Only the assistant's have a loss."""
    messages = [(str(each.get("role")), _message_text(each)) for each in _objects(line.get("messages"))]
    start = position = 0
    for index, (role, text) in enumerate(messages):
        if (position := prompt.find(text.strip(), position)) < 0:
            break
        position += len(text.strip())
        start = start if role == "assistant" else index + 1
    later = dropwhile(lambda message: message[0] != "assistant", messages[start:])
    return [{"role": role, "text": shorten(text), "masked": role != "assistant"} for role, text in later]


def _message_text(message: Line) -> str:
    """Return a message's thoughts, its content and its tool calls, each on a line of its own."""
    calls = [call.get("function", call) for call in _objects(message.get("tool_calls"))]
    parts = [message.get("reasoning_content"), message.get("content"), *map(as_text, calls)]
    return "\n".join(str(part) for part in parts if part)


def _objects(value: object) -> list[Line]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def as_text(value: object) -> str:
    """Return a string as it is and any other value as JSON, shortened."""
    return shorten(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def shorten(value: object) -> str:
    """Shorten a long text in the middle, because the answer is usually at the end."""
    text, half = str(value), MAX_CHARACTERS // 2
    if len(text) <= MAX_CHARACTERS:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
