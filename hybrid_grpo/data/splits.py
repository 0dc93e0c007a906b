"""The prompts that a run trains on, and those that it is evaluated on."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from hybrid_grpo.config.evaluation import EvaluationSettings
from hybrid_grpo.data.prompts import PromptMaker
from hybrid_grpo.data.sources import DatasetReader, Source, Table, Tables
from hybrid_grpo.data.spec import DatasetSpec
from hybrid_grpo.data.stored import Item, Store, Stored
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Prompt
from hybrid_grpo.runtime.seeds import derive_seed

VALIDATION_SPLITS = ("validation", "test", "train")


@dataclass(frozen=True)
class Splits:
    train: Stored[Prompt]
    validation: Stored[Prompt]
    notices: tuple[str, ...]


def load_splits(
    maker: PromptMaker,
    reader: DatasetReader,
    evaluation: EvaluationSettings,
    train_rows: Table | None = None,
    validation_rows: Tables | None = None,
) -> Splits:
    """Rows in memory come after the datasets that the settings name."""
    data, store = reader.settings, Store()
    train = validation = store.write(list[Item[Prompt]]())
    notices = maker.template.notices
    splits: list[str | None] = []
    for source in _training_sources(reader, train_rows):
        made = maker.make(source, store)
        kept, held = _hold_out(source.name, made.prompts, evaluation.split_dataset_ratio or 0, data.data_seed)
        train += kept
        validation += held
        splits.append(source.split)
        notices += made.notices
    for source in _validation_sources(reader, evaluation, validation_rows):
        made = maker.make(source, store)
        validation += made.prompts
        splits.append(source.split)
        notices += made.notices
        if source.split and not source.name.partition("#")[0].endswith(f"@{source.split}"):
            notices.append(f"--val_dataset {source.name} is its {source.split} split. Add @name for another.")
    if data.dataset_num_proc > 1 and not any(splits):
        notices.append("--dataset_num_proc has no effect: it unpacks Hugging Face datasets, and none is named.")
    once = validation.select([*{(prompt.dataset, prompt.row): at for at, prompt in enumerate(validation)}.values()])
    if len(once) < len(validation):
        notices.append(f"Left out {len(validation) - len(once):,} repeats: evaluation counts each row once.")
    return Splits(train, once, (*notices, *_overlap(train, once)))


def _training_sources(reader: DatasetReader, rows: Table | None) -> Iterator[Source]:
    for text in reader.settings.dataset:
        yield reader.read(DatasetSpec.parse("--dataset", text))
    if rows is not None:
        yield reader.in_memory("train_dataset", rows)


def _validation_sources(reader: DatasetReader, evaluation: EvaluationSettings, rows: Tables | None) -> Iterator[Source]:
    for text in evaluation.val_dataset:
        yield reader.read(DatasetSpec.parse("--val_dataset", text), VALIDATION_SPLITS)
    if isinstance(rows, Mapping):
        yield from (reader.in_memory(str(name), table) for name, table in rows.items())
    elif rows is not None:
        yield reader.in_memory("eval_dataset", rows)


def _hold_out(name: str, prompts: Stored[Prompt], ratio: float, seed: int) -> tuple[Stored[Prompt], Stored[Prompt]]:
    """A row that #N repeats is held out with all its copies."""
    if not ratio:
        return prompts, prompts[:0]
    rows, places = np.unique(prompts.rows, return_index=True)
    count = max(int(Fraction(str(ratio)) * len(rows)), 1)  # in floats, 0.29 x 100 is under 29
    if count == len(rows):
        raise UserError(f"{name} has one usable row, so none can be held out for evaluation. Give --val_dataset.")
    # By a hash of each, so that the order of two rows depends neither on the others nor on Python's version.
    held = np.sort(np.fromiter((derive_seed(seed, "hold out", int(row)) for row in rows), np.int64).argsort()[:count])
    return prompts.select(~np.isin(prompts.rows, rows[held])), prompts.select(places[held])


def _overlap(train: Stored[Prompt], validation: Stored[Prompt]) -> list[str]:
    held = {prompt.text for prompt in validation}
    seen = {prompt.text for prompt in train if prompt.text in held} if held else set()
    if not (both := [prompt.where for prompt in validation if prompt.text in seen]):
        return []
    return [f"{len(both):,} of the {len(validation):,} validation prompts are trained on too (first: {both[0]})."]
