"""Loads a run's prompts."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any

from hybrid_grpo.config.data import DataSettings
from hybrid_grpo.data.conversation import conversation
from hybrid_grpo.data.sources import read_rows
from hybrid_grpo.data.system import system_prompt
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Prompt

_ROWS_PER_BATCH = 1024


@dataclass(frozen=True)
class PromptSet:
    prompts: tuple[Prompt, ...]
    dropped: int  # rows whose prompt was over the limit


def load_prompts(settings: DataSettings, tokenizer: Any, max_prompt_tokens: int) -> PromptSet:
    template = ChatTemplate(tokenizer)
    system = system_prompt(settings.system)
    prompts = [prompt for dataset in settings.dataset for prompt in _prompts_of(dataset, system, template)]
    kept = tuple(prompt for prompt in prompts if len(prompt.ids) <= max_prompt_tokens)
    if not kept:
        shortest = min(prompts, key=lambda prompt: len(prompt.ids))
        raise UserError(
            f"Every prompt is over the limit of {max_prompt_tokens} tokens; the shortest ({shortest.where}) has "
            f"{len(shortest.ids)}. Raise --max_length or --vllm_max_model_len, or lower --max_completion_length."
        )
    return PromptSet(kept, dropped=len(prompts) - len(kept))


def _prompts_of(dataset: str, system: str | None, template: ChatTemplate) -> Iterator[Prompt]:
    for batch in batched(enumerate(read_rows(dataset)), _ROWS_PER_BATCH):
        chats = [conversation(row, system) for _, row in batch]
        texts = [template.render(chat, row.where) for chat, (_, row) in zip(chats, batch, strict=True)]
        for (index, row), chat, text, ids in zip(batch, chats, texts, template.encode(texts), strict=True):
            yield Prompt(dataset, index, chat, row.columns, text, tuple(ids), row.where)
