"""From rows to prompts that fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import batched
from typing import Any

from hybrid_grpo.config.data import DataSettings
from hybrid_grpo.data.conversation import conversation, has_plain_prompt
from hybrid_grpo.data.row import Row
from hybrid_grpo.data.sources import Source
from hybrid_grpo.data.system import system_prompt
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Prompt

_ROWS_PER_BATCH = 1024


@dataclass(frozen=True)
class PromptSet:
    prompts: tuple[Prompt, ...]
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

    def make(self, source: Source) -> PromptSet:
        whole = list(self._render(source))
        prompts = [self._cut(prompt) for prompt in whole]
        kept = tuple(prompt for prompt in prompts if len(prompt.ids) <= self._limit)
        if not kept:
            shortest = min(prompts, key=lambda prompt: len(prompt.ids))
            raise UserError(
                f"Every prompt of {source.name} is over the limit of {self._limit} tokens; the shortest "
                f"({shortest.where}) has {len(shortest.ids)}. Raise --max_length or --vllm_max_model_len, lower "
                "--max_completion_length, or pass --truncation_strategy left."
            )
        notices, share = [], f"of the {len(whole):,} prompts of {source.name}"
        if dropped := len(prompts) - len(kept):
            notices.append(f"Dropped {dropped:,} {share}, which have over {self._limit} tokens.")
        elif cut := sum(prompt is not before for prompt, before in zip(prompts, whole, strict=True)):
            notices.append(f"Cut the start off {cut:,} {share}, to leave {self._cut_at} tokens.")
        return PromptSet(kept, tuple(notices))

    def _render(self, source: Source) -> Iterator[Prompt]:
        for batch in batched(source.rows, _ROWS_PER_BATCH):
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
