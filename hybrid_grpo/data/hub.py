"""Rows from the Hugging Face hub, or from a folder laid out like a dataset there."""

from pathlib import Path

from hybrid_grpo.data.row import Row
from hybrid_grpo.runtime.errors import UserError


def read_hub(spec: str, name: str, subset: str | None) -> list[Row]:
    import datasets

    try:
        table = datasets.load_dataset(name, subset, split="train")
    except Exception as error:  # datasets, the hub's client, its HTTP library and Arrow share no base class
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else None
        if Path(name).is_dir():
            problem, fix = "the folder has no train split that loads", "Check the subset, or name a JSONL file in it."
        else:
            problem = "no such file, and it did not load from the Hugging Face hub"
            fix = "Check the name, the subset (name:subset), the network and, for a private dataset, HF_TOKEN."
        raise UserError(f"--dataset {spec}: {problem} ({cause or error}). {fix}") from error
    return [Row(columns, f"{spec}, row {number}") for number, columns in enumerate(table, start=1)]
