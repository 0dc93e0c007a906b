"""What a value of --dataset names: a file, a folder or a hub dataset."""

import os
from collections.abc import Callable
from pathlib import Path

from hybrid_grpo.data.hub import read_hub
from hybrid_grpo.data.json_file import read_json
from hybrid_grpo.data.row import Row
from hybrid_grpo.runtime.errors import UserError, did_you_mean

READERS: dict[str, Callable[[Path], list[Row]]] = {".jsonl": read_json, ".ndjson": read_json, ".json": read_json}

# A hub name may hold a dot too (org/set-v0.1), so only these endings mark a file.
_FILE_SUFFIXES = {*READERS, ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".xlsx", ".gz", ".zst", ".zip"}


def read_rows(spec: str) -> list[Row]:
    if not spec.strip():
        raise UserError("--dataset has an empty value. Give a JSONL file or a Hugging Face dataset.")
    rows = _read(spec)
    if not rows:
        raise UserError(f"--dataset {spec} has no rows. Give a dataset with at least one prompt.")
    return rows


def _read(spec: str) -> list[Row]:
    path = Path(os.path.expanduser(spec))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    if path.is_dir():
        return read_hub(spec, str(path), None)
    if path.exists():
        return _read_file(path)
    if "#" in path.name:
        raise UserError(f"--dataset {spec}: taking a sample with #N is not supported. Leave it out.")
    name, _, subset = str(path).partition(":")
    if not Path(name).is_dir() and (_is_path(spec.partition(":")[0]) or path.suffix.lower() in _FILE_SUFFIXES):
        hint = did_you_mean(path.name, (neighbour.name for neighbour in path.parent.glob("*")))
        raise UserError(f"--dataset {spec}: no such file or folder (looked for {path.absolute()}).{hint}")
    return read_hub(spec, name, subset or None)


def _is_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or Path(name).suffix.lower() in _FILE_SUFFIXES


def _read_file(path: Path) -> list[Row]:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise UserError(
            f"--dataset {path}: only {', '.join(READERS)} files are read. "
            "Convert it to a .jsonl file, with one JSON object on each line."
        )
    return reader(path)
