"""A dataset's row before it becomes a prompt, and the limits on its size."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hybrid_grpo.errors import UserError, notify, printable
from hybrid_grpo.files import read_lines

MAX_DEPTH = 64


@dataclass(frozen=True)
class Row:
    columns: Mapping[str, Any]
    where: str  # such as "train.jsonl, line 3"


@dataclass(frozen=True)
class Reading:
    """The size limit and the expected column names, for the reader of a file."""

    max_row_mb: float
    names: frozenset[str]  # in lower case: a table's header has one of these columns
    keeps_line_endings: bool = True  # inside a quoted cell. Version 0.1.0 made each of them \n

    @property
    def max_bytes(self) -> int:
        return int(self.max_row_mb * 2**20)

    def lines(self, path: Path, newline: str | None = None) -> Iterator[str]:
        """Yield a file's lines. An oversized line is cut, so that it can be rejected without reading all of it."""
        size = None if path.suffix.lower() == ".gz" or not path.is_file() else path.stat().st_size
        with progress(path.name, total=size, unit="B") as bar:
            for line in read_lines(path, notify, self.max_bytes + 1, newline):
                yield line
                bar.update(len(line))

    def check_size(self, size: int, where: str, cause: str = "") -> None:
        if size > self.max_bytes:
            raise UserError(
                f"{where}: the row is over {self.max_row_mb:g} MB.{cause} Raise --max_row_mb, or remove the row."
            )

    def check(self, row: Row) -> None:
        """Raise UserError if a row is too large or nested too deeply. Walks level by level, without recursion."""
        size, level = 0, [row.columns]
        for _ in range(MAX_DEPTH):
            inner: list[Any] = []
            for holder in level:
                for value in holder if isinstance(holder, list | tuple) else holder.values():
                    if isinstance(value, str):
                        size += size_of(value)
                    elif isinstance(value, dict | list | tuple):
                        size += len(value)
                        inner.append(value)
                    elif isinstance(value, bytes):
                        size += len(value)
            self.check_size(size, row.where)
            if not (level := inner):
                return
        raise too_deep(row.where)


def size_of(text: str) -> int:
    """Return the size of the text in UTF-8 bytes."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: the row is nested over {MAX_DEPTH} deep. Flatten it, or give that part as a string.")


class _Bar(tqdm):
    monitor_interval = 0  # no thread: the ranks may be forked from this process


def progress(name: object, items: Iterable[Any] | None = None, total: int | None = None, unit: str = "row") -> tqdm:
    """Return a progress bar that appears only on a terminal, and only after a second."""
    return _Bar(items, printable(str(name)), total, unit=unit, unit_scale=True, disable=None, leave=False, delay=1)
