"""Rows from the Hugging Face hub, or from a folder laid out like a dataset there."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hybrid_grpo.data.files import reader_of
from hybrid_grpo.data.spec import DatasetSpec
from hybrid_grpo.runtime.errors import UserError

_SAVED = ("state.json", "dataset_dict.json")  # by save_to_disk
_CARD_SAYS_HOW = ("features", "field", "names", "column_names")


def read_hub(spec: DatasetSpec, splits: Sequence[str], processes: int) -> tuple[Any, str]:
    """A datasets.Dataset, and its split: the one in `spec`, or else the first of `splits` that exists."""
    import datasets

    with _explained(spec):
        if _is_saved(spec):
            saved = datasets.load_from_disk(spec.name)
            subsets = [saved if isinstance(saved, dict) else {"train": saved}]
        else:
            workers = processes if processes > 1 else None
            subsets = [datasets.load_dataset(_place(spec), name, num_proc=workers) for name in spec.subsets or [None]]
    split = _split(spec, splits, subsets)
    try:
        return datasets.concatenate_datasets([subset[split] for subset in subsets]), split
    except ValueError as error:
        raise UserError(f"{spec}: these subsets' columns differ in type. Name each as a dataset of its own.") from error


def folder_files(spec: DatasetSpec, splits: Sequence[str], notices: list[str]) -> tuple[list[Path], str] | None:
    """The JSON or CSV files of a folder's split, which `datasets` would guess types for. None for other folders."""
    import datasets

    if _is_saved(spec):
        return None
    with _explained(spec), TemporaryDirectory() as empty:  # a cache's guessed features would pass for the card's
        names = spec.subsets or [None]
        builders = [datasets.load_dataset_builder(_place(spec), name, cache_dir=empty) for name in names]
    subsets = [builder.config.data_files or {} for builder in builders]
    if all(len(builder.builder_configs) == 1 for builder in builders):
        notices += _unread(spec, {Path(name).resolve() for split in subsets[0].values() for name in split})
    split = _split(spec, splits, subsets)
    files = [Path(name) for subset in subsets for name in subset[split]]
    plain = all(
        builder.name in ("json", "csv")
        and not builder.info.features
        and not any(getattr(builder.config, name, None) for name in _CARD_SAYS_HOW)
        for builder in builders
    )
    return (files, str(split)) if plain and all(map(reader_of, files)) else None


def _unread(spec: DatasetSpec, read: Collection[Path]) -> list[str]:
    """`datasets` passes over a file that is named for no split, or is not of the commonest format."""
    names = [path.relative_to(spec.name) for path in sorted(Path(spec.name).rglob("*")) if path.resolve() not in read]
    unread = [name for name in names if reader_of(name) and not any(part.startswith(".") for part in name.parts)]
    if not unread:
        return []
    more = f" and {len(unread) - 1} more" if unread[1:] else ""
    return [f"{spec}: {unread[0]}{more} is in none of the folder's splits, and is not read. Name it by itself."]


def _place(spec: DatasetSpec) -> str:
    """`datasets` would take a folder that is called json or parquet for that format, and read the working folder."""
    return str(Path(spec.name).absolute()) if Path(spec.name).is_dir() else spec.name


def _is_saved(spec: DatasetSpec) -> bool:
    return not spec.subsets and any(Path(spec.name, name).is_file() for name in _SAVED)


def _split(spec: DatasetSpec, splits: Sequence[str], subsets: Sequence[Collection[str]]) -> str:
    found = [str(name) for name in subsets[0] if all(name in subset for subset in subsets)]
    wanted = [spec.split] if spec.split else splits
    split = next((name for name in wanted if name in found), None)
    if split is None:
        raise UserError(f"{spec} has no {' or '.join(wanted)} split. Add @ and one of: {', '.join(found)}.")
    return split


@contextmanager
def _explained(spec: DatasetSpec) -> Iterator[None]:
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
        raise UserError(f"{spec}: {problem} ({cause or error}). {fix}") from error
