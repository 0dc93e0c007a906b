"""From rows to prompts that fit."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import batched
from typing import Any

from hybrid_grpo.config.data import DataSettings
from hybrid_grpo.data.conversation import conversation, has_plain_prompt
from hybrid_grpo.data.row import Row
from hybrid_grpo.data.sources import Source
from hybrid_grpo.data.stored import Item, Store, Stored
from hybrid_grpo.data.system import system_prompt
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Prompt

ROWS_PER_BATCH = 256


@dataclass(frozen=True)
class PromptSet:
    prompts: Stored[Prompt]
    notices: tuple[str, ...] = ()


class PromptMaker:
    def __init__(self, settings: DataSettings, tokenizer: Any, limit: int, now: datetime | None = None) -> None:
        """No prompt will have over `limit` tokens. `now` is the date that a template shows; left out: today's."""
        now = now or datetime.now()
        self.template = ChatTemplate(tokenizer, settings.chat_template_kwargs, now, settings.agent_template)
        self._settings, self._tokenizer, self._limit = settings, tokenizer, limit
        self._system = system_prompt(settings.system)
        self._cut_at = settings.max_prompt_length
        if settings.truncation_strategy == "left":
            self._cut_at = min(limit, self._cut_at or limit)

    def make(self, source: Source, store: Store) -> PromptSet:
        lengths = array("L")  # before any cut
        shortest: Prompt | None = None

        def fitting() -> Iterator[Item[Prompt]]:
            nonlocal shortest
            for whole in self._render(source):
                lengths.append(len(whole.ids))
                if not whole.ids:
                    raise UserError(f"{whole.where}: the prompt has no tokens. Check the model's tokenizer.")
                if len((prompt := self._cut(whole)).ids) <= self._limit:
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
        notices, share = [], f"of the {len(lengths):,} prompts of {source.name}"
        if dropped := len(lengths) - len(kept):
            notices.append(f"Dropped {dropped:,} {share}, which have over {self._limit} tokens.")
        elif cut := int((kept.lengths < lengths).sum()):
            notices.append(f"Cut the start off {cut:,} {share}, to leave {self._cut_at} tokens.")
        return PromptSet(kept, tuple(notices))

    def _render(self, source: Source) -> Iterator[Prompt]:
        for batch in batched(source.rows, ROWS_PER_BATCH):
            chats, texts = zip(*(self._text(row) for _, row in batch), strict=True)
            for (index, row), chat, text, ids in zip(batch, chats, texts, self.template.encode(texts), strict=True):
                yield Prompt(source.name, index, chat, row.columns, text, tuple(ids), row.where)

    def _text(self, row: Row) -> tuple[Sequence[Any], str]:
        column = self._settings.prompt_column
        if self._settings.use_chat_template or not has_plain_prompt(row, column):
            chat = conversation(row, self._system, column)
            return chat, self.template.with_tools(row.columns.get("tools"), row.where).render(chat, row.where)
        if self._system is not None:
            raise UserError(
                f"{row.where}: --use_chat_template false leaves no place for --system. Put its text in the prompts."
            )
        turn = conversation(row, None, column)[-1]
        return (turn,), self.template.plain(turn["content"], row.where)

    def _cut(self, prompt: Prompt) -> Prompt:
        if self._cut_at is None or len(prompt.ids) <= self._cut_at:
            return prompt
        ids = prompt.ids[-self._cut_at :]
        return replace(prompt, ids=ids, text=self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))
