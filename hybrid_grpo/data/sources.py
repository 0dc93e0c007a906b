"""The rows of a file, a folder, a hub dataset or a table in memory."""

import heapq
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from hybrid_grpo.config.data import DataSettings, RowSettings
from hybrid_grpo.data.columns import ColumnMap
from hybrid_grpo.data.conversation import PROMPT_COLUMNS
from hybrid_grpo.data.files import READERS, reader_of
from hybrid_grpo.data.hub import folder_files, read_hub
from hybrid_grpo.data.json_file import read_json
from hybrid_grpo.data.progress import progress
from hybrid_grpo.data.row import Reading, Row
from hybrid_grpo.data.spec import DatasetSpec
from hybrid_grpo.runtime.errors import UserError, did_you_mean
from hybrid_grpo.runtime.seeds import derive_seed

type Table = Iterable[Mapping[str, Any]]  # such as a datasets.Dataset, or a list of dicts
type Tables = Table | Mapping[str, Table]  # one, or several by name
type Numbered = Iterable[tuple[int, Row]]  # each after its place in the whole dataset, from 0

# A hub name may hold a dot too (org/set-v0.1), so only these endings mark a file.
_FILE_SUFFIXES = {*READERS, ".txt", ".arrow", ".xlsx", ".gz", ".zst", ".zip"}


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    rows: Numbered  # read as they are asked for, once
    split: str | None = None  # of a hub dataset


class RowReader:
    """Keeps rows within the limits, and gives them the names of --columns."""

    def __init__(self, settings: RowSettings, wanted: Iterable[str]) -> None:
        """`wanted` are the columns by which a table's header is known."""
        names = frozenset(name.strip().lower() for name in [*wanted, *settings.columns])
        self._reading, self._columns = Reading(settings.max_row_mb, names), ColumnMap(settings.columns)

    def finish(self) -> list[str]:
        """Once every dataset has been read. Returns the notices."""
        self._columns.check_found()
        return [*dict.fromkeys(self._reading.notices), *self._columns.notices]

    def read_file(self, path: Path) -> Iterator[Row]:
        """As JSON, unless its name says otherwise."""
        return map(self._finished, (reader_of(path) or read_json)(path, self._reading))

    def _finished(self, row: Row) -> Row:
        self._reading.check(row)
        return self._columns.apply(row)


class DatasetReader(RowReader):
    def __init__(self, settings: DataSettings, *, typed_folders: bool = False) -> None:
        """With `typed_folders`, `datasets` reads a folder's JSON and CSV files, and guesses their types."""
        super().__init__(settings, [settings.prompt_column] if settings.prompt_column else PROMPT_COLUMNS)
        self.settings, self._typed_folders = settings, typed_folders

    def read(self, spec: DatasetSpec, splits: Sequence[str] = ("train",)) -> Source:
        """`splits` are those of a hub dataset to take if `spec` names none, the best first."""
        path, is_folder = Path(spec.name), os.path.isdir(spec.name)  # noqa: PTH112 (Path's raises on a long name)
        if os.path.exists(path) and not is_folder:  # noqa: PTH110
            _check_file(spec, path)
            return Source(spec.text, self._from_files(spec, [path]))
        if not is_folder and _is_path(spec.text.removeprefix("hf::"), path):
            raise UserError(f"{spec}: no such file or folder (looked for {path.absolute()}).{_nearest(path)}")
        if is_folder and not self._typed_folders and (found := folder_files(spec, splits, self._reading.notices)):
            return Source(spec.text, self._from_files(spec, found[0]), found[1])
        table, split = read_hub(spec, splits, self.settings.dataset_num_proc)
        if table.info.builder_name == "csv" and not is_folder:
            notice = f"{spec} is CSV, whose types `datasets` guesses: 007 may be 7. Download the file to keep its text."
            self._reading.notices.append(notice)
        indices: Sequence[int] = range(len(table))
        if spec.count and indices:
            indices = [index for index, _ in self._drawn(spec.count, enumerate(indices))]
            table = table.select(indices)
        rows = zip(indices, progress(spec.text, table), strict=True)
        return Source(spec.text, _some(spec, self._from_table(spec.text, rows)), split)

    def in_memory(self, name: str, table: Table) -> Source:
        return Source(name, _some(name, self._from_table(name, enumerate(progress(name, table)))))

    def _from_files(self, spec: DatasetSpec, files: Sequence[Path]) -> Numbered:
        rows: Numbered = enumerate(row for path in files for row in self.read_file(path))
        yield from _some(spec, progress(spec.text, self._drawn(spec.count, rows)) if spec.count else rows)

    def _from_table(self, name: str, rows: Iterable[tuple[int, Any]]) -> Numbered:
        for index, columns in rows:
            where = f"{name}, row {index + 1}"
            if not isinstance(columns, Mapping):
                fix = "Give one split, or a list of dicts."
                raise UserError(f"{where} is {columns!r:.40}, not a dict of columns. {fix}")
            yield index, self._finished(Row(dict(columns), where))

    def _drawn[T](self, count: int, rows: Iterable[tuple[int, T]]) -> list[tuple[int, T]]:
        """No row is drawn twice until all have been drawn. Only those that are drawn are kept in memory."""
        first = heapq.nsmallest(count, rows, key=lambda row: derive_seed(self.settings.data_seed, "draw", row[0]))
        return sorted(islice(cycle(first), count), key=lambda row: row[0])


def _some(name: object, rows: Numbered) -> Numbered:
    row = None
    for row in rows:
        yield row
    if row is None:
        raise UserError(f"{name} has no rows. Give a dataset with at least one prompt.")


def _is_path(typed: str, path: Path) -> bool:
    return typed.startswith((".", "/", "~")) or len(path.parts) > 2 or path.suffix.lower() in _FILE_SUFFIXES


def _nearest(path: Path) -> str:
    try:
        return did_you_mean(path.name, (neighbour.name for neighbour in path.parent.iterdir()))
    except (OSError, ValueError):
        return ""


def _check_file(spec: DatasetSpec, path: Path) -> None:
    if spec.subsets or spec.split:
        raise UserError(f"{spec}: a file has no subsets or splits. Write {path} or {path}#N.")
    if reader_of(path) is None:
        raise UserError(
            f"{spec}: only {', '.join(READERS)} files are read, and .gz after those of text. "
            "Convert it to a .jsonl file, with one JSON object on each line, or save it as CSV."
        )
