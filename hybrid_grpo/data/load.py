"""Reads the rows that a dataset's name stands for: a file, a folder, a Hub dataset or a table in memory."""

import heapq
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hybrid_grpo.config.inputs import DataSettings, RowSettings
from hybrid_grpo.data.json_reader import read_json
from hybrid_grpo.data.messages import PROMPT_COLUMNS, ArrowColumns, ColumnMap
from hybrid_grpo.data.readers import READERS, read_parquet, reader_of
from hybrid_grpo.data.rows import Reading, Row, progress
from hybrid_grpo.errors import UserError, did_you_mean, hub_error, notify
from hybrid_grpo.records import derive_seed

_FORM = "Write name[:subset][@split][#rows], as in openai/gsm8k:main@test#100."
_PARTS = re.compile(r"(?P<name>.+?)(?::(?P<subsets>[^:@]+))?(?:@(?P<split>[^:@/]+))?")

_SAVED = ("state.json", "dataset_dict.json")  # by save_to_disk
_CARD_READ_OPTIONS = ("features", "field", "names", "column_names")

type Table = Iterable[Mapping[str, Any]]  # such as a datasets.Dataset, or a list of dicts
type Tables = Table | Mapping[str, Table]  # one, or several by name
type Numbered = Iterable[tuple[int, Row]]  # each row with its index in the dataset

# A hub name may hold a dot too (org/set-v0.1), so only these endings mark a file.
_FILE_SUFFIXES = {*READERS, ".txt", ".arrow", ".xlsx", ".gz", ".zst", ".zip"}


@dataclass(frozen=True)
class DatasetSpec:
    """A value of --dataset, in the form name[:subset][@split][#rows]."""

    flag: str
    text: str  # as the user typed it
    name: str
    subsets: tuple[str, ...] = ()
    split: str | None = None
    count: int | None = None

    @classmethod
    def parse(cls, flag: str, text: str) -> "DatasetSpec":
        """Parse a flag's value. An existing path is used as it is, even if it contains :, @ or #."""
        if text.startswith("ms::"):
            raise UserError(f"{flag} {text}: ModelScope is not read. Give the Hugging Face name, or download it first.")
        name, count = os.path.expanduser(text.removeprefix("hf::")), None  # noqa: PTH111 (Path's raises on ~unknown)
        if not _exists(name) and "#" in Path(name).name:
            name, _, digits = name.rpartition("#")
            if not digits.isdecimal() or not (count := int(digits)):
                raise UserError(f"{flag} {text}: a number of rows over 0 must follow the #. {_FORM}")
        if not name.strip():
            raise UserError(f"{flag} has an empty value. Give a JSONL file or a Hugging Face dataset.")
        parts = _PARTS.fullmatch(name)
        if parts is None or _exists(name):
            return cls(flag, text, name, count=count)
        subsets = tuple(parts["subsets"].split("/")) if parts["subsets"] else ()
        return cls(flag, text, parts["name"], subsets, parts["split"], count)

    def __str__(self) -> str:
        return f"{self.flag} {self.text}"


def _exists(name: str) -> bool:
    return os.path.exists(name)  # noqa: PTH110 (Path's raises on a name that is too long)


def read_hub(spec: DatasetSpec, splits: Sequence[str], processes: int) -> tuple[Any, str]:
    """Return a datasets.Dataset and its split's name.

    The split is the one in `spec`, or else the first of `splits` that exists.
    """
    import datasets

    with _explain_errors(spec):
        if _is_saved(spec):
            saved = datasets.load_from_disk(spec.name)
            subsets = [saved if isinstance(saved, dict) else {"train": saved}]
        else:
            workers = processes if processes > 1 else None
            subsets = [
                datasets.load_dataset(_datasets_path(spec), name, num_proc=workers) for name in spec.subsets or [None]
            ]
    split = _choose_split(spec, splits, subsets)
    try:
        return datasets.concatenate_datasets([subset[split] for subset in subsets]), split
    except ValueError as error:
        raise UserError(f"{spec}: these subsets' columns differ in type. Name each as a dataset of its own.") from error


def folder_files(spec: DatasetSpec, splits: Sequence[str]) -> tuple[list[Path], str] | None:
    """Return the JSON or CSV files of a folder's split, and the split's name. None for any other kind of folder.

    We read these files ourselves, because `datasets` would guess the types of their columns.
    """
    import datasets

    if _is_saved(spec):
        return None
    with (
        _explain_errors(spec),
        TemporaryDirectory() as empty,
    ):  # a cache's guessed features would look like the dataset card's
        names = spec.subsets or [None]
        builders = [datasets.load_dataset_builder(_datasets_path(spec), name, cache_dir=empty) for name in names]
    subsets = [builder.config.data_files or {} for builder in builders]
    if all(len(builder.builder_configs) == 1 for builder in builders):
        _notify_about_unread_files(spec, {Path(name).resolve() for split in subsets[0].values() for name in split})
    split = _choose_split(spec, splits, subsets)
    files = [Path(name) for subset in subsets for name in subset[split]]
    plain = all(
        builder.name in ("json", "csv")
        and not builder.info.features
        and not any(getattr(builder.config, name, None) for name in _CARD_READ_OPTIONS)
        for builder in builders
    )
    return (files, str(split)) if plain and all(map(reader_of, files)) else None


def _notify_about_unread_files(spec: DatasetSpec, read: Collection[Path]) -> None:
    """Report the files that `datasets` skips: those named for no split, or not in the folder's most common format."""
    names = [path.relative_to(spec.name) for path in sorted(Path(spec.name).rglob("*")) if path.resolve() not in read]
    unread = [name for name in names if reader_of(name) and not any(part.startswith(".") for part in name.parts)]
    if not unread:
        return
    more = f" and {len(unread) - 1} more" if unread[1:] else ""
    notify(f"{spec}: {unread[0]}{more} is in none of the folder's splits, and is not read. Name it by itself.")


def _datasets_path(spec: DatasetSpec) -> str:
    """Return the name to give `datasets`.

    A folder's is absolute, or one called json or parquet would be taken for that format.
    """
    return str(Path(spec.name).absolute()) if Path(spec.name).is_dir() else spec.name


def _is_saved(spec: DatasetSpec) -> bool:
    return not spec.subsets and any(Path(spec.name, name).is_file() for name in _SAVED)


def _choose_split(spec: DatasetSpec, splits: Sequence[str], subsets: Sequence[Collection[str]]) -> str:
    found = [str(name) for name in subsets[0] if all(name in subset for subset in subsets)]
    wanted = [spec.split] if spec.split else splits
    split = next((name for name in wanted if name in found), None)
    if split is None:
        raise UserError(f"{spec} has no {' or '.join(wanted)} split. Add @ and one of: {', '.join(found)}.")
    return split


@contextmanager
def _explain_errors(spec: DatasetSpec) -> Iterator[None]:
    import datasets

    try:
        yield
    except Exception as error:  # datasets, the hub's client, its HTTP library and Arrow share no base class
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
        if Path(spec.name).is_dir():
            problem, fix = "the folder did not load as a dataset", "Check the subset, or name the files in it."
        else:
            problem = "no such file, and it did not load from the Hugging Face hub"
            fix = "Check the name, the subset (name:subset), the network and, for a private dataset, HF_TOKEN."
        raise hub_error(f"{spec}: {problem} ({cause or error}). {fix}", error) from error


@dataclass(frozen=True)
class RowSource:
    name: str  # as the user gave it
    rows: Numbered  # lazy, and can be iterated only once
    split: str | None = None  # of a hub dataset


class RowReader:
    """Reads rows, checks their size, and applies --columns."""

    def __init__(self, settings: RowSettings, wanted: Iterable[str], *, keeps_line_endings: bool = True) -> None:
        """`wanted` are the column names that identify a table's header line."""
        names = frozenset(name.strip().lower() for name in [*wanted, *settings.columns])
        self._reading = Reading(settings.max_row_mb, names, keeps_line_endings)
        self._columns = ColumnMap(settings.columns)

    def finish(self) -> None:
        """Check --columns against all the rows. Call this after the last dataset has been read."""
        self._columns.check_found()
        self._columns.notify_about_replaced_columns()

    def read_file(self, path: Path) -> Iterator[Row]:
        """Read a file's rows. A file with an unknown suffix is read as JSON."""
        rows = (reader_of(path) or read_json)(path, self._reading)
        if reader_of(path) is read_parquet:
            rows = (Row(ArrowColumns(row.columns), row.where) for row in rows)
        return map(self._process_row, rows)

    def _process_row(self, row: Row) -> Row:
        self._reading.check(row)
        return self._columns.apply(row)


class DatasetReader(RowReader):
    """Reads datasets by name."""

    def __init__(self, settings: DataSettings, *, typed_folders: bool = False, keeps_line_endings: bool = True) -> None:
        """With `typed_folders`, `datasets` reads a folder's JSON and CSV files, and guesses their types."""
        wanted = [settings.prompt_column] if settings.prompt_column else PROMPT_COLUMNS
        super().__init__(settings, wanted, keeps_line_endings=keeps_line_endings)
        self.settings, self._typed_folders = settings, typed_folders

    def read(self, spec: DatasetSpec, splits: Sequence[str] = ("train",)) -> RowSource:
        """Open a dataset. If `spec` names no split, the first of `splits` that exists is used."""
        path, is_folder = Path(spec.name), os.path.isdir(spec.name)  # noqa: PTH112 (Path's raises on a long name)
        if os.path.exists(path) and not is_folder:  # noqa: PTH110
            _check_file(spec, path)
            return RowSource(spec.text, self._from_files(spec, [path]))
        if not is_folder and _is_path(spec.text.removeprefix("hf::"), path):
            raise UserError(f"{spec}: no such file or folder (looked for {path.absolute()}).{_suggest_file(path)}")
        if is_folder and not self._typed_folders and (found := folder_files(spec, splits)):
            return RowSource(spec.text, self._from_files(spec, found[0]), found[1])
        table, split = read_hub(spec, splits, self.settings.dataset_num_proc)
        if table.info.builder_name == "csv" and not is_folder:
            notify(f"{spec} is CSV, whose types `datasets` guesses: 007 may be 7. Download the file to keep its text.")
        indices: Sequence[int] = range(len(table))
        if spec.count and indices:
            indices = [index for index, _ in self._sample_rows(spec.count, enumerate(indices))]
            table = table.select(indices)
        rows = zip(indices, progress(spec.text, table), strict=True)
        return RowSource(spec.text, _require_rows(spec, self._from_table(spec.text, rows, ArrowColumns)), split)

    def in_memory(self, name: str, table: Table) -> RowSource:
        kind: Any = ArrowColumns if hasattr(table, "features") else dict  # a datasets.Dataset has them
        return RowSource(name, _require_rows(name, self._from_table(name, enumerate(progress(name, table)), kind)))

    def _from_files(self, spec: DatasetSpec, files: Sequence[Path]) -> Numbered:
        rows: Numbered = enumerate(row for path in files for row in self.read_file(path))
        yield from _require_rows(spec, progress(spec.text, self._sample_rows(spec.count, rows)) if spec.count else rows)

    def _from_table(self, name: str, rows: Iterable[tuple[int, Any]], kind: type[dict[str, Any]]) -> Numbered:
        for index, columns in rows:
            where = f"{name}, row {index}"
            if not isinstance(columns, Mapping):
                fix = "Give one split, or a list of dicts."
                raise UserError(f"{where} is {columns!r:.40}, not a dict of columns. {fix}")
            yield index, self._process_row(Row(kind(columns), where))

    def _sample_rows[T](self, count: int, rows: Iterable[tuple[int, T]]) -> list[tuple[int, T]]:
        """Sample `count` rows for #N, repeating none until all are used. Only the sampled rows are kept in memory."""
        first = heapq.nsmallest(count, rows, key=lambda row: derive_seed(self.settings.data_seed, "draw", row[0]))
        return sorted(islice(cycle(first), count), key=lambda row: row[0])


def _require_rows(name: object, rows: Numbered) -> Numbered:
    """Yield the rows, and raise UserError if there are none."""
    row = None
    for row in rows:
        yield row
    if row is None:
        raise UserError(f"{name} has no rows. Give a dataset with at least one prompt.")


def _is_path(typed: str, path: Path) -> bool:
    return typed.startswith((".", "/", "~")) or len(path.parts) > 2 or path.suffix.lower() in _FILE_SUFFIXES


def _suggest_file(path: Path) -> str:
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
