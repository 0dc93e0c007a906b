"""Rows from JSON Lines, or from one JSON array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hybrid_grpo.data.row import Row
from hybrid_grpo.data.text import read_text
from hybrid_grpo.runtime.errors import UserError

_FIX = "Write one JSON object on each line, or one JSON array of objects."
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def read_json(path: Path) -> list[Row]:
    text = read_text(path)
    values = _array_items(path, text) if text.lstrip().startswith("[") else _lines(path, text)
    rows = []
    for line, value in values:
        where = f"{path}, line {line}"
        if not isinstance(value, dict):
            raise UserError(f"{where}: a row must be a JSON object, not {json.dumps(value):.40}. {_FIX}")
        rows.append(Row(value, where))
    return rows


def _lines(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    # Not splitlines(), which also cuts at U+2028 inside a string.
    for number, line in enumerate(text.split("\n"), start=1):
        line = line.removeprefix("\ufeff")  # files joined with cat keep their marks
        if line.strip():
            yield number, _decode(path, line, first_line=number)


def _array_items(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Decodes twice: once to check the syntax, and once to learn where each item starts."""
    decoder = json.JSONDecoder()
    line, counted, end = 1, 0, text.index("[") + 1
    for item in _decode(path, text, first_line=1):
        gap = _BETWEEN_ITEMS.match(text, end)
        start = gap.end() if gap else end
        line += text.count("\n", counted, start)
        counted, end = start, decoder.raw_decode(text, start)[1]
        yield line, item


def _decode(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}"
        raise UserError(f"{where}: invalid JSON ({error.msg}: column {error.colno}). {_FIX}") from error
