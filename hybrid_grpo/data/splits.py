"""The prompts that a run trains on, and those that it is evaluated on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from hybrid_grpo.config.data import DataSettings
from hybrid_grpo.config.evaluation import EvaluationSettings
from hybrid_grpo.data.prompts import PromptMaker
from hybrid_grpo.data.sources import Source, Table, Tables, read_source, shuffled, source_in_memory
from hybrid_grpo.data.spec import DatasetSpec
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Prompt

VALIDATION_SPLITS = ("validation", "test", "train")


@dataclass(frozen=True)
class Splits:
    train: tuple[Prompt, ...]
    validation: tuple[Prompt, ...]
    notices: tuple[str, ...]


def load_splits(
    maker: PromptMaker,
    data: DataSettings,
    evaluation: EvaluationSettings,
    train_rows: Table | None = None,
    validation_rows: Tables | None = None,
) -> Splits:
    """Rows in memory come after the datasets that the settings name."""
    train: list[Prompt] = []
    validation: list[Prompt] = []
    notices = maker.template.notices
    splits: list[str | None] = []
    for source in _training_sources(data, train_rows):
        made = maker.make(source)
        kept, held = _hold_out(source.name, made.prompts, evaluation.split_dataset_ratio or 0, data.data_seed)
        train += kept
        validation += held
        splits.append(source.split)
        notices += made.notices
    for source in _validation_sources(data, evaluation, validation_rows):
        made = maker.make(source)
        validation += made.prompts
        splits.append(source.split)
        notices += made.notices
        if source.split and not source.name.partition("#")[0].endswith(f"@{source.split}"):
            notices.append(f"--val_dataset {source.name} is its {source.split} split. Add @name for another.")
    if data.dataset_num_proc > 1 and not any(splits):
        notices.append("--dataset_num_proc has no effect: it unpacks Hugging Face datasets, and none is named.")
    once = tuple({(prompt.dataset, prompt.row): prompt for prompt in validation}.values())
    if len(once) < len(validation):
        notices.append(f"Left out {len(validation) - len(once):,} repeats: evaluation counts each row once.")
    return Splits(tuple(train), once, (*notices, *_overlap(train, once)))


def _training_sources(data: DataSettings, rows: Table | None) -> Iterator[Source]:
    for text in data.dataset:
        yield read_source(DatasetSpec.parse("--dataset", text), data)
    if rows is not None:
        yield source_in_memory("train_dataset", rows)


def _validation_sources(data: DataSettings, evaluation: EvaluationSettings, rows: Tables | None) -> Iterator[Source]:
    for text in evaluation.val_dataset:
        yield read_source(DatasetSpec.parse("--val_dataset", text), data, VALIDATION_SPLITS)
    if isinstance(rows, Mapping):
        yield from (source_in_memory(str(name), table) for name, table in rows.items())
    elif rows is not None:
        yield source_in_memory("eval_dataset", rows)


def _hold_out(name: str, prompts: Sequence[Prompt], ratio: float, seed: int) -> tuple[list[Prompt], list[Prompt]]:
    """A row that #N repeats is held out with all its copies."""
    if not ratio:
        return list(prompts), []
    rows = {prompt.row: prompt for prompt in prompts}
    count = max(int(Fraction(str(ratio)) * len(rows)), 1)  # in floats, 0.29 x 100 is under 29
    if count == len(rows):
        raise UserError(f"{name} has one usable row, so none can be held out for evaluation. Give --val_dataset.")
    held = set(shuffled(rows, seed, "hold out")[:count])
    return [prompt for prompt in prompts if prompt.row not in held], [rows[row] for row in sorted(held)]


def _overlap(train: Sequence[Prompt], validation: Sequence[Prompt]) -> list[str]:
    seen = {prompt.text for prompt in train} if validation else set()
    if not (both := [prompt for prompt in validation if prompt.text in seen]):
        return []
    return [f"{len(both):,} of the {len(validation):,} validation prompts are trained on too (first: {both[0].where})."]
