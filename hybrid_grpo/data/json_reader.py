"""Reads rows from JSON Lines and JSON files, one row at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from hybrid_grpo.data.rows import Reading, Row, size_of, too_deep
from hybrid_grpo.errors import UserError

_JSON_FIX = "Write one JSON object on each line, or one JSON array of objects."
_SPACE = re.compile(r"[ \t\n]*")
_DECODER = json.JSONDecoder()


def read_json(path: Path, reading: Reading) -> Iterator[Row]:
    """Read JSON Lines, a JSON array of objects, or a series of indented JSON objects."""
    lines, head = reading.lines(path), [""]
    while not head[-1].strip() and (line := next(lines, "")):
        head.append(line)
    first = head[-1].strip()
    if first.startswith("[") or first == "{":
        values = _parse_json_items(path, chain(head[1:], lines), reading)
    else:
        values = _parse_json_lines(path, chain(head[1:], lines), reading)
    for where, value in values:
        if not isinstance(value, dict):
            found = "a list" if isinstance(value, list) else f"{json.dumps(value):.40}"
            raise UserError(f"{where}: a row must be a JSON object, not {found}. {_JSON_FIX}")
        yield Row(value, where)


def _parse_json_lines(path: Path, lines: Iterable[str], reading: Reading) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines, start=1):
        where, line = f"{path}, line {number}", line.removesuffix("\n")
        reading.check_size(size_of(line), where)
        line = line.removeprefix("\ufeff")  # files joined with cat keep their marks
        if line.strip():
            try:
                yield where, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _json_error(where, error) from error


def _parse_json_items(path: Path, lines: Iterator[str], reading: Reading) -> Iterator[tuple[str, Any]]:
    """Parse the items one at a time, so that each has a line number and an oversized one is never read in full."""
    window = _JsonWindow(path, lines, reading)
    in_array = window.take("[")
    more = not (in_array and window.starts_with("]"))
    while more:
        yield window.take_value()
        more = window.take(",") if in_array else not window.is_at_end()
    if in_array and not window.take("]"):
        raise window.error("Expecting ',' or ']'")
    if not window.is_at_end():
        raise window.error("Extra data")


class _JsonWindow:
    """The part of a JSON file around the reading position. Until the file ends, it holds more than the largest row."""

    def __init__(self, path: Path, lines: Iterator[str], reading: Reading) -> None:
        self._path, self._lines, self._reading = path, lines, reading
        self._text, self._at, self._line, self._column = "", 0, 1, 1
        self._ahead = reading.max_bytes + 64  # so that a number or an escape which is cut off lies beyond the limit
        self._has_more = True
        self._advance(0)

    def is_at_end(self) -> bool:
        return self._at == len(self._text)

    def starts_with(self, character: str) -> bool:
        return self._text.startswith(character, self._at)

    def take(self, character: str) -> bool:
        """Move past the character if it comes next, and return whether it did."""
        if found := self.starts_with(character):
            self._advance(self._at + 1)
        return found

    def take_value(self) -> tuple[str, Any]:
        """Parse the next value, and return it with its place in the file."""
        where = f"{self._path}, line {self._line}"
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            reached = len(self._text) if error.msg.startswith("Unterminated string") else error.pos
            self._reading.check_size(reached - self._at, where)
            self._move_to(error.pos)
            raise self.error(error.msg) from error
        except (ValueError, RecursionError) as error:
            raise _json_error(where, error) from error
        self._reading.check_size(end - self._at, where)
        self._advance(end)
        return where, value

    def error(self, problem: str) -> UserError:
        """Return the error for invalid JSON at the reading position."""
        return _invalid_json(f"{self._path}, line {self._line}", problem, self._column)

    def _advance(self, position: int) -> None:
        """Move to the first character from `position` on that is not a space, and read on if the window runs low."""
        self._move_to(_skip_space(self._text, position))
        while self._has_more and len(self._text) - self._at < self._ahead:
            parts = [self._text[self._at :]]
            size = len(parts[0])
            while self._has_more and size < 2 * self._ahead:
                parts.append(next(self._lines, ""))
                size, self._has_more = size + len(parts[-1]), bool(parts[-1])
            self._text, self._at = "".join(parts), 0
            self._move_to(_skip_space(self._text, 0))

    def _move_to(self, position: int) -> None:
        line_end = self._text.rfind("\n", self._at, position)
        self._line += self._text.count("\n", self._at, position)
        self._column = position - line_end if line_end >= 0 else self._column + position - self._at
        self._at = position


def _skip_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _invalid_json(where: str, problem: str, column: int) -> UserError:
    return UserError(f"{where}: invalid JSON ({problem}: column {column}). {_JSON_FIX}")


def _json_error(where: str, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return too_deep(where)
    if isinstance(error, json.JSONDecodeError):
        return _invalid_json(where, error.msg, error.colno)
    return UserError(f"{where}: a number has too many digits to be read. Put quotes round it.")
