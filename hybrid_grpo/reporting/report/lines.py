"""Reads the files of a run that may still be writing them."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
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
