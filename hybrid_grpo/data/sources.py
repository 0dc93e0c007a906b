"""The rows of a file, a folder, a hub dataset or a table in memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from hybrid_grpo.config.data import DataSettings
from hybrid_grpo.data.hub import read_hub
from hybrid_grpo.data.json_file import read_json
from hybrid_grpo.data.row import Row
from hybrid_grpo.data.spec import DatasetSpec
from hybrid_grpo.runtime.errors import UserError, did_you_mean
from hybrid_grpo.runtime.seeds import derive_seed

type Table = Iterable[Mapping[str, Any]]  # such as a datasets.Dataset, or a list of dicts
type Tables = Table | Mapping[str, Table]  # one, or several by name

READERS: dict[str, Callable[[Path], list[Row]]] = {".jsonl": read_json, ".ndjson": read_json, ".json": read_json}

# A hub name may hold a dot too (org/set-v0.1), so only these endings mark a file.
_FILE_SUFFIXES = {*READERS, ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".xlsx", ".gz", ".zst", ".zip"}


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    rows: Sequence[tuple[int, Row]]  # each after its place in the whole dataset, from 0
    split: str | None = None  # of a hub dataset


def read_source(spec: DatasetSpec, settings: DataSettings, splits: Sequence[str] = ("train",)) -> Source:
    """`splits` are those of a hub dataset to take if `spec` names none, the best first."""
    path = Path(spec.name)
    if path.exists() and not path.is_dir():
        rows = _read_file(spec, path)
        return Source(spec.text, [(index, rows[index]) for index in _chosen(spec, len(rows), settings.data_seed)])
    if not path.is_dir() and _is_path(spec.text.removeprefix("hf::"), path):
        hint = did_you_mean(path.name, (neighbour.name for neighbour in path.parent.glob("*")))
        raise UserError(f"{spec}: no such file or folder (looked for {path.absolute()}).{hint}")
    table, split = read_hub(spec, splits, settings.dataset_num_proc)
    indices = _chosen(spec, len(table), settings.data_seed)
    return Source(spec.text, _numbered(spec.text, zip(indices, table.select(indices), strict=True)), split)


def source_in_memory(name: str, table: Table) -> Source:
    if not (rows := _numbered(name, enumerate(table))):
        raise UserError(f"{name} has no rows. Give a dataset with at least one prompt.")
    return Source(name, rows)


def shuffled(indices: Iterable[int], seed: int, purpose: str) -> list[int]:
    """By a hash of each, so that the order of two rows depends neither on the others nor on Python's version."""
    return sorted(indices, key=lambda index: derive_seed(seed, purpose, index))


def _chosen(spec: DatasetSpec, size: int, seed: int) -> Sequence[int]:
    """No row is drawn twice until all have been drawn."""
    if not size:
        raise UserError(f"{spec} has no rows. Give a dataset with at least one prompt.")
    if spec.count is None:
        return range(size)
    return sorted(islice(cycle(shuffled(range(size), seed, "draw")), spec.count))


def _numbered(name: str, rows: Iterable[tuple[int, Any]]) -> list[tuple[int, Row]]:
    numbered = []
    for index, columns in rows:
        where = f"{name}, row {index + 1}"
        if not isinstance(columns, Mapping):
            raise UserError(f"{where} is {columns!r:.40}, not a dict of columns. Give one split, or a list of dicts.")
        numbered.append((index, Row(dict(columns), where)))
    return numbered


def _is_path(typed: str, path: Path) -> bool:
    return typed.startswith((".", "/", "~")) or len(path.parts) > 2 or path.suffix.lower() in _FILE_SUFFIXES


def _read_file(spec: DatasetSpec, path: Path) -> list[Row]:
    if spec.subsets or spec.split:
        raise UserError(f"{spec}: a file has no subsets or splits. Write {path} or {path}#N.")
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(
            f"{spec}: only {', '.join(READERS)} files are read. "
            "Convert it to a .jsonl file, with one JSON object on each line."
        )
    return reader(path)
