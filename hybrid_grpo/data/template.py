"""Renders messages to text with the tokenizer's chat template, and encodes the text."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from copy import copy
from datetime import datetime
from functools import cached_property
from typing import Any, Self

from jinja2 import TemplateError

from hybrid_grpo.data.messages import Message
from hybrid_grpo.data.tools import as_plain_turns, schemas, with_manual
from hybrid_grpo.errors import UserError, notify

_KWARGS = "--chat_template_kwargs"
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, variables: Mapping[str, Any], now: datetime, agent_template: str | None = None
    ) -> None:
        """`now` is the date that every prompt shows."""
        own = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"tools", "documents"}
        if taken := sorted(own & variables.keys()):
            raise UserError(f"--chat_template_kwargs can't set {taken[0]}, which is no template variable. Remove it.")
        self._tokenizer, self._variables, self._now = tokenizer, variables, now
        self.eos_id: int | None = tokenizer.eos_token_id
        self.is_hermes = agent_template == "hermes"
        self._tools: Sequence[Any] = schemas(variables.get("tools") if self.is_hermes else None, _KWARGS)

    def with_tools(self, tools: Any, where: str) -> Self:
        """Return the template for a row that has these `tools`. They are shown only with --agent_template."""
        if not (found := self.is_hermes and schemas(tools, where)):
            return self
        _ = self._template  # made once, and not by each copy
        own = copy(self)
        own._tools = found
        return own

    def notify_about_unused_variables(self) -> None:
        text = self._template if self._tokenizer.chat_template else ""
        for name in self._variables:
            if not re.search(rf"\b{re.escape(name)}\b", text) and not (name == "tools" and self.is_hermes):
                notify(f"--chat_template_kwargs: {name} has no effect, since the model's chat template doesn't use it.")

    def render(self, messages: Sequence[Message], where: str, *, add_generation_prompt: bool = True) -> str:
        """Return the text of a conversation. `where` names the row in error messages."""
        turns, variables = as_plain_turns(messages) if self.is_hermes else list(messages), self._variables
        if self._tools and "<tools>" in self._template:  # the wording that the model was trained with
            variables = {**variables, "tools": self._tools}
        elif self._tools:
            turns, variables = with_manual(turns, self._tools), {**variables, "tools": None}
        try:
            text = self._tokenizer.apply_chat_template(
                turns,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
        except (TemplateError, TypeError, ValueError) as error:  # the last two from a variable of the wrong type
            raise UserError(
                f"{where}: the model's chat template refused this prompt ({error}). "
                "Change its turns, --system or --chat_template_kwargs."
            ) from error
        return self._clean(text, where)

    def plain(self, text: str, where: str) -> str:
        """Return the text without a template, after any BOS token that the tokenizer would add."""
        return self._clean(self._added_bos + text, where)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        # Any BOS has been written already. Over-long prompts are the caller's to report, hence not verbose.
        encoded = self._tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return encoded["input_ids"]

    @cached_property
    def _template(self) -> str:
        if not self._tokenizer.chat_template:
            raise UserError(
                "--model has no chat template, so its prompts can't be rendered. Use the model's instruct version, "
                "put a chat_template.jinja in its folder, or give prompts as strings with --use_chat_template false."
            )
        # Llama's templates print the date on each call. transformers passes a template only plain data, so the
        # function can't be replaced; its results are written into the template instead.
        text = self._tokenizer.get_chat_template()
        return _DATE_CALL.sub(lambda call: json.dumps(self._now.strftime(call[2])), text)

    @cached_property
    def _added_bos(self) -> str:
        adds_one = self._tokenizer("a")["input_ids"][0] == self._tokenizer.bos_token_id
        return self._tokenizer.bos_token if adds_one else ""

    def _clean(self, text: str, where: str) -> str:
        """Remove repeated BOS tokens from the start, and check the characters."""
        bos = self._tokenizer.bos_token
        while bos and text.startswith(bos * 2):
            text = text.removeprefix(bos)
        return check_characters(text, where)


def check_characters(text: str, where: str) -> str:
    """Return the text, or raise UserError if it has a lone surrogate.

    JSON allows those, and the tokenizer would reject them without naming the row.
    """
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: the text holds {text[error.start]!a}, half of a character. Remove it.") from error
    return text
