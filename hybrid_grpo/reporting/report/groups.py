"""The groups that the page shows: all of a small run's, and an even sample of a large one's."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, groupby, islice
from pathlib import Path
from typing import Any

from hybrid_grpo.reporting.report.lines import Line, Reader, number, spread_out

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
