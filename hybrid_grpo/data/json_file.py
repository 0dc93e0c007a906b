"""Rows from JSON Lines, from one JSON array, or from indented objects that follow each other."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from hybrid_grpo.data.progress import progress
from hybrid_grpo.data.row import Reading, Row, size_of, too_deep
from hybrid_grpo.runtime.errors import UserError

_FIX = "Write one JSON object on each line, or one JSON array of objects."
_SPACE = re.compile(r"[ \t\n]*")
_DECODER = json.JSONDecoder()


def read_json(path: Path, reading: Reading) -> Iterator[Row]:
    lines, head = reading.lines(path), [""]
    while not head[-1].strip() and (line := next(lines, "")):
        head.append(line)
    first = head[-1].strip()
    if first.startswith("[") or first == "{":
        values = _items(path, "".join(chain(head, lines)), reading)
    else:
        values = _lines(path, chain(head[1:], lines), reading)
    for where, value in values:
        if not isinstance(value, dict):
            found = "a list" if isinstance(value, list) else f"{json.dumps(value):.40}"
            raise UserError(f"{where}: a row must be a JSON object, not {found}. {_FIX}")
        yield Row(value, where)


def _lines(path: Path, lines: Iterable[str], reading: Reading) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, start=1):
        where, line = f"{path}, line {number}", line.removesuffix("\n")
        reading.check_size(size_of(line), where)
        line = line.removeprefix("\ufeff")  # files joined with cat keep their marks
        if line.strip():
            try:
                yield where, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _refusal(where, error) from error


def _items(path: Path, text: str, reading: Reading) -> Iterator[tuple[str, Any]]:
    """One at a time, so that each has its line, and only the file's text is ever whole in memory."""
    at, line, counted = _skip(text, 0), 1, 0
    in_array = text.startswith("[", at)
    at = _skip(text, at + in_array)
    more = not (in_array and text.startswith("]", at))
    try:
        with progress(path.name, total=len(text), unit="B") as bar:
            while more:
                bar.update(at - counted)
                line, counted = line + text.count("\n", counted, at), at
                value, end = _DECODER.raw_decode(text, at)
                reading.check_size(end - at, f"{path}, line {line}")
                yield f"{path}, line {line}", value
                at = _skip(text, end)
                if (more := text.startswith(",", at) if in_array else at < len(text)) and in_array:
                    at = _skip(text, at + 1)
        if in_array and not text.startswith("]", at):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if in_array and (at := _skip(text, at + 1)) < len(text):
            raise json.JSONDecodeError("Extra data", text, at)
    except (ValueError, RecursionError) as error:
        raise _refusal(f"{path}, line {getattr(error, 'lineno', line)}", error) from error


def _skip(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _refusal(where: str, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return too_deep(where)
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"{where}: invalid JSON ({error.msg}: column {error.colno}). {_FIX}")
    return UserError(f"{where}: a number has too many digits to be read. Put quotes round it.")
