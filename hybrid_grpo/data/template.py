"""From messages to text and token ids, with the tokenizer's own chat template."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from hybrid_grpo.data.conversation import Message
from hybrid_grpo.runtime.errors import UserError

_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "--model has no chat template, so its prompts can't be rendered. "
                "Use the model's instruct version, or put a chat_template.jinja in its folder."
            )
        self._tokenizer = tokenizer
        # Llama's templates print the date on each call. transformers passes a template only plain data, so the
        # function can't be replaced; its results are written into the template instead.
        now = datetime.now()
        self._template = _DATE_CALL.sub(lambda call: json.dumps(now.strftime(call[2])), tokenizer.get_chat_template())

    def render(self, messages: Sequence[Message], where: str) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                list(messages), chat_template=self._template, tokenize=False, add_generation_prompt=True
            )
            text.encode()  # JSON can spell half of a surrogate pair, which the tokenizer rejects without naming a row
        except TemplateError as error:
            raise UserError(
                f"{where}: the model's chat template refused this prompt ({error}). Change its turns or --system."
            ) from error
        except UnicodeEncodeError as error:
            character = error.object[error.start]
            raise UserError(f"{where}: the prompt holds {character!a}, half of a character. Remove it.") from error
        bos = self._tokenizer.bos_token
        while bos and text.startswith(bos * 2):
            text = text.removeprefix(bos)
        return text

    def encode(self, texts: list[str]) -> list[list[int]]:
        # The template has written any BOS already. Over-long prompts are the caller's to report, hence not verbose.
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
