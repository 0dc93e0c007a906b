"""Turns rows into tokenized prompts, and splits, orders and fingerprints them."""

import hashlib
import json
import random
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import batched
from typing import Any

import numpy as np

from hybrid_grpo.config.algorithm import EvaluationSettings
from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.data.load import DatasetReader, DatasetSpec, RowSource, Table, Tables
from hybrid_grpo.data.messages import conversation, has_plain_prompt, system_prompt
from hybrid_grpo.data.rows import Row
from hybrid_grpo.data.store import Item, PromptWriter, StoredPrompts
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.data.tools import tools_in
from hybrid_grpo.errors import UserError, notify
from hybrid_grpo.records import Prompt, derive_seed

ROWS_PER_BATCH = 256

VALIDATION_SPLITS = ("validation", "test", "train")


class PromptMaker:
    """Renders rows with the chat template, tokenizes them, and enforces the prompt length limit."""

    def __init__(
        self,
        settings: DataSettings,
        tokenizer: Any,
        limit: int,
        now: datetime | None = None,
        has_environment: bool = False,
    ) -> None:
        """No prompt will have over `limit` tokens. `now` is the date that a template shows, by default today's."""
        now = now or datetime.now()
        agent_template = settings.agent_template or ("auto" if has_environment else None)
        self.template = ChatTemplate(tokenizer, settings.chat_template_kwargs, now, agent_template)
        self._settings, self._tokenizer, self._limit = settings, tokenizer, limit
        self._has_environment = has_environment
        self._noticed: set[str] = set()
        self._system = system_prompt(settings.system)
        self._truncate_to = settings.max_prompt_length
        if settings.truncation_strategy == "left":
            self._truncate_to = min(limit, self._truncate_to or limit)

    def make(self, source: RowSource, store: PromptWriter) -> StoredPrompts[Prompt]:
        """Tokenize a dataset's rows into `store`. Prompts that are too long are truncated or dropped, with a notice."""
        lengths = array("L")  # before any cut
        shortest: Prompt | None = None

        def fitting() -> Iterator[Item[Prompt]]:
            nonlocal shortest
            for full in self._render(source):
                lengths.append(len(full.ids))
                if not full.ids:
                    raise UserError(f"{full.where}: the prompt has no tokens. Check the model's tokenizer.")
                if len((prompt := self._truncate(full)).ids) <= self._limit:
                    yield prompt, prompt.row, prompt.ids, prompt.columns
                elif shortest is None or len(prompt.ids) < len(shortest.ids):
                    shortest = prompt

        kept = store.write(fitting())
        if shortest and not kept:
            raise UserError(
                f"Every prompt of {source.name} is over the limit of {self._limit} tokens; the shortest "
                f"({shortest.where}) has {len(shortest.ids)}. Raise --max_length or --vllm_max_model_len, lower "
                "--max_completion_length, or pass --truncation_strategy left."
            )
        share = f"of the {len(lengths):,} prompts of {source.name}"
        if dropped := len(lengths) - len(kept):
            notify(f"Dropped {dropped:,} {share}, which have over {self._limit} tokens.")
        elif cut := int((kept.lengths < lengths).sum()):
            notify(f"Cut the start off {cut:,} {share}, to leave {self._truncate_to} tokens.")
        return kept

    def _render(self, source: RowSource) -> Iterator[Prompt]:
        for batch in batched(source.rows, ROWS_PER_BATCH):
            chats, texts = zip(*(self._text(row) for _, row in batch), strict=True)
            for (index, row), chat, text, ids in zip(batch, chats, texts, self.template.encode(texts), strict=True):
                yield Prompt(source.name, index, chat, row.columns, text, tuple(ids), row.where)

    def _text(self, row: Row) -> tuple[Sequence[Any], str]:
        column, tools = self._settings.prompt_column, tools_in(row.columns)
        is_chat = self._settings.use_chat_template or self._has_environment or not has_plain_prompt(row, column)
        if isinstance(tools, str | list | tuple | dict) and tools and tools != "[]":
            self._notify_if_tools_are_unused(row, is_chat)
        if is_chat:
            chat = conversation(row, self._system, column, may_be_empty=self._has_environment)
            text = self.template.with_tools(None if self._has_environment else tools, row.where).render(chat, row.where)
            self._notify_if_rendered(row, chat[-1]["content"])
            return chat, text
        if self._system is not None:
            raise UserError(
                f"{row.where}: --use_chat_template false leaves no place for --system. Put its text in the prompts."
            )
        turn = conversation(row, None, column)[-1]
        return (turn,), self.template.plain(turn["content"], row.where)

    def _notify_if_tools_are_unused(self, row: Row, is_chat: bool) -> None:
        if self._has_environment:
            reason = "The model sees the environment's tools instead."
        elif not is_chat:
            reason = "To show them, give the prompt as messages, and pass --agent_template auto."
        elif not self.template.shows_tools:
            reason = "To show them, pass --agent_template auto."
        else:
            return
        self._notify_once("tools", f"The column tools is not in the prompts (first: {row.where}). {reason}")

    def _notify_if_rendered(self, row: Row, content: str) -> None:
        if marker := self.template.marker_in(content):
            fix = "" if self._has_environment else ", or give it as a string with --use_chat_template false"
            self._notify_once(
                "rendered",
                f"A prompt has {marker}, so it seems to be rendered already, and the chat template is applied to it "
                f"again (first: {row.where}). Remove the template's text from it{fix}.",
            )

    def _notify_once(self, topic: str, text: str) -> None:
        if topic not in self._noticed:
            self._noticed.add(topic)
            notify(text)

    def _truncate(self, prompt: Prompt) -> Prompt:
        if self._truncate_to is None or len(prompt.ids) <= self._truncate_to:
            return prompt
        ids = prompt.ids[-self._truncate_to :]
        return replace(prompt, ids=ids, text=self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


@dataclass(frozen=True)
class Splits:
    train: StoredPrompts[Prompt]
    validation: StoredPrompts[Prompt]


def load_splits(
    maker: PromptMaker,
    reader: DatasetReader,
    evaluation: EvaluationSettings,
    train_rows: Table | None = None,
    validation_rows: Tables | None = None,
) -> Splits:
    """Load the training and validation prompts. Rows in memory come after the datasets that the settings name."""
    data, store = reader.settings, PromptWriter()
    train = validation = store.write(list[Item[Prompt]]())
    maker.template.notify_about_unused_variables()
    maker.template.notify_about_tool_format()
    splits: list[str | None] = []
    for source in _training_sources(reader, train_rows):
        prompts = maker.make(source, store)
        kept, held = _hold_out(source.name, prompts, evaluation.split_dataset_ratio or 0, data.data_seed)
        train += kept
        validation += held
        splits.append(source.split)
    for source in _validation_sources(reader, evaluation, validation_rows):
        validation += maker.make(source, store)
        splits.append(source.split)
        if source.split and not source.name.partition("#")[0].endswith(f"@{source.split}"):
            notify(f"--val_dataset {source.name} is its {source.split} split. Add @name for another.")
    if data.dataset_num_proc > 1 and not any(splits):
        notify("--dataset_num_proc has no effect: it unpacks Hugging Face datasets, and none is named.")
    once = validation.select([*{(prompt.dataset, prompt.row): at for at, prompt in enumerate(validation)}.values()])
    if len(once) < len(validation):
        notify(f"Left out {len(validation) - len(once):,} repeats: evaluation counts each row once.")
    _notify_about_overlap(train, once)
    return Splits(train, once)


def _training_sources(reader: DatasetReader, rows: Table | None) -> Iterator[RowSource]:
    for text in reader.settings.dataset:
        yield reader.read(DatasetSpec.parse("--dataset", text))
    if rows is not None:
        yield reader.in_memory("train_dataset", rows)


def _validation_sources(
    reader: DatasetReader, evaluation: EvaluationSettings, rows: Tables | None
) -> Iterator[RowSource]:
    for text in evaluation.val_dataset:
        yield reader.read(DatasetSpec.parse("--val_dataset", text), VALIDATION_SPLITS)
    if isinstance(rows, Mapping):
        yield from (reader.in_memory(str(name), table) for name, table in rows.items())
    elif rows is not None:
        yield reader.in_memory("eval_dataset", rows)


def _hold_out(
    name: str, prompts: StoredPrompts[Prompt], ratio: float, seed: int
) -> tuple[StoredPrompts[Prompt], StoredPrompts[Prompt]]:
    """Split prompts into training and validation. If #N repeats a held-out row, no copy of it is trained on."""
    if not ratio:
        return prompts, prompts[:0]
    rows, places = np.unique(prompts.rows, return_index=True)
    count = max(int(Fraction(str(ratio)) * len(rows)), 1)  # in floats, 0.29 x 100 is under 29
    if count == len(rows):
        raise UserError(f"{name} has one usable row, so none can be held out for evaluation. Give --val_dataset.")
    # By a hash of each, so that the order of two rows depends neither on the others nor on Python's version.
    held = np.sort(np.fromiter((derive_seed(seed, "hold out", int(row)) for row in rows), np.int64).argsort()[:count])
    return prompts.select(~np.isin(prompts.rows, rows[held])), prompts.select(places[held])


def _notify_about_overlap(train: StoredPrompts[Prompt], validation: StoredPrompts[Prompt]) -> None:
    held = {prompt.text for prompt in validation}
    seen = {prompt.text for prompt in train if prompt.text in held} if held else set()
    if both := [prompt.where for prompt in validation if prompt.text in seen]:
        notify(f"{len(both):,} of the {len(validation):,} validation prompts are trained on too (first: {both[0]}).")


@dataclass(frozen=True)
class ShuffledOrder[T]:
    """An endless stream of shuffled epochs. It has no state, so a resume needs only a position."""

    rows: Sequence[T]
    seed: int
    name: str  # streams of one seed differ by their names

    def take(self, position: int, count: int) -> list[T]:
        """Return `count` rows, starting at `position` in the stream."""
        places = (divmod(each, len(self.rows)) for each in range(position, position + count))
        rows = (_permutation(len(self.rows), self.seed, self.name, epoch).item(index) for epoch, index in places)
        return [self.rows[row] for row in rows]


@lru_cache(maxsize=6)
def _permutation(size: int, seed: int, name: str, epoch: int) -> np.ndarray:
    # Python keeps random() the same between versions, but not shuffle(), and a resume may follow an upgrade.
    generator = random.Random(derive_seed(seed, name, epoch))
    return np.fromiter((generator.random() for _ in range(size)), float, size).argsort(kind="stable")


class Digests:
    """Hashes each dataset's row indices and column values. The file's format doesn't affect the hash."""

    def __init__(self) -> None:
        self._hashes: defaultdict[str, hashlib.blake2b] = defaultdict(lambda: hashlib.blake2b(digest_size=16))
        self._encoder = json.JSONEncoder(skipkeys=True, default=_text)

    def add(self, dataset: str, index: int, columns: Mapping[str, Any]) -> None:
        ordered = sorted(columns.items(), key=lambda column: column[0])
        self._hashes[dataset].update(self._encoder.encode([index, ordered]).encode())

    @property
    def by_dataset(self) -> dict[str, str]:
        return {name: found.hexdigest() for name, found in self._hashes.items()}


def digests(rows: Iterable[tuple[str, int, Mapping[str, Any]]]) -> dict[str, str]:
    """Return a hash for each dataset, from (dataset, row index, columns) tuples."""
    found = Digests()
    for row in rows:
        found.add(*row)
    return found.by_dataset


def _text(value: object) -> str:
    """Return stable text for a value that JSON can't encode. An unknown object's str() may contain its address."""
    return str(value) if isinstance(value, bytes | date | time | timedelta | Decimal) else type(value).__name__
