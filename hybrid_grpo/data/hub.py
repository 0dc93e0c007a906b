"""Rows from the Hugging Face hub, or from a folder laid out like a dataset there."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hybrid_grpo.data.spec import DatasetSpec
from hybrid_grpo.runtime.errors import UserError


def read_hub(spec: DatasetSpec, splits: Sequence[str], processes: int) -> tuple[Any, str]:
    """A datasets.Dataset, and its split: the one in `spec`, or else the first of `splits` that exists."""
    import datasets

    subsets = [_load(spec, subset, processes) for subset in spec.subsets or [None]]
    found = [name for name in subsets[0] if all(name in subset for subset in subsets)]
    wanted = [spec.split] if spec.split else splits
    split = next((name for name in wanted if name in found), None)
    if split is None:
        raise UserError(f"{spec} has no {' or '.join(wanted)} split. Add @ and one of: {', '.join(found)}.")
    try:
        return datasets.concatenate_datasets([subset[split] for subset in subsets]), split
    except ValueError as error:
        raise UserError(f"{spec}: these subsets' columns differ in type. Name each as a dataset of its own.") from error


def _load(spec: DatasetSpec, subset: str | None, processes: int) -> Any:
    import datasets

    try:
        return datasets.load_dataset(spec.name, subset, num_proc=processes if processes > 1 else None)
    except Exception as error:  # datasets, the hub's client, its HTTP library and Arrow share no base class
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
        if Path(spec.name).is_dir():
            problem, fix = "the folder did not load as a dataset", "Check the subset, or name a JSONL file in it."
        else:
            problem = "no such file, and it did not load from the Hugging Face hub"
            fix = "Check the name, the subset (name:subset), the network and, for a private dataset, HF_TOKEN."
        raise UserError(f"{spec}: {problem} ({cause or error}). {fix}") from error
