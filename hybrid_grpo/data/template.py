"""Renders messages to text with the tokenizer's chat template, and encodes the text."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from copy import copy
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any, Self

from jinja2 import TemplateError

from hybrid_grpo.data.messages import Message
from hybrid_grpo.data.tool_calls import HERMES, TEMPLATE_FORMATS, Call, CallFormat
from hybrid_grpo.data.tools import as_plain_turns, schemas, with_manual, with_parsed_arguments
from hybrid_grpo.errors import UserError, notify

_KWARGS = "--chat_template_kwargs"
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
_PROBE = "HybridGrpoProbe"
_COMMON_MARKERS = ("<|im_start|>", "<|start_header_id|>", "[INST]")  # a dataset may be rendered for another model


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
        self._agent_template, self.shows_tools = agent_template, agent_template is not None
        self.tools: Sequence[Any] = schemas(variables.get("tools") if self.shows_tools else None, _KWARGS)

    @property
    def is_hermes(self) -> bool:
        """Whether we write calls and results in the Hermes format, instead of leaving them to the chat template."""
        return self._agent_template == "hermes" or (self.shows_tools and self._own_format is None)

    @property
    def call_format(self) -> CallFormat:
        """The format in which a prompt with tools asks the model to call them."""
        return (self._own_format if self._describes_tools else None) or HERMES

    def with_tools(self, tools: Any, where: str) -> Self:
        """Return the template for a row that has these `tools`. They are shown only with --agent_template."""
        if not (found := self.shows_tools and schemas(tools, where)):
            return self
        _ = self._template, self._own_format  # made once, and not by each copy
        own = copy(self)
        own.tools = found
        return own

    def notify_about_unused_variables(self) -> None:
        text = self._template if self._tokenizer.chat_template else ""
        for name in self._variables:
            if not re.search(rf"\b{re.escape(name)}\b", text) and not (name == "tools" and self.shows_tools):
                notify(f"--chat_template_kwargs: {name} has no effect, since the model's chat template doesn't use it.")

    def notify_about_tool_format(self) -> None:
        if self._agent_template == "auto" and self.is_hermes:
            notify("The model's chat template has no tool calls in a known format, so Hermes' format is used.")

    def render(self, messages: Sequence[Message], where: str, *, add_generation_prompt: bool = True) -> str:
        """Return the text of a conversation. `where` names the row in error messages."""
        turns: Sequence[Mapping[str, Any]] = messages
        variables = self._variables
        if self.shows_tools:
            turns = as_plain_turns(messages) if self.is_hermes else [*map(with_parsed_arguments, messages)]
        if self.tools and self._describes_tools:  # the wording that the model was trained with
            variables = {**variables, "tools": self.tools}
        elif self.tools:
            turns, variables = with_manual(turns, self.tools), {**variables, "tools": None}
        return self._clean(self._apply(turns, variables, where, add_generation_prompt), where)

    def marker_in(self, text: str) -> str | None:
        """Return a token that chat templates write around a turn, if `text` has one."""
        return next((marker for marker in self._markers if marker in text), None)

    def plain(self, text: str, where: str) -> str:
        """Return the text without a template, after any BOS token that the tokenizer would add."""
        return self._clean(self._added_bos + text, where)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        # Any BOS has been written already. Over-long prompts are the caller's to report, hence not verbose.
        encoded = self._tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return encoded["input_ids"]

    def _apply(
        self, turns: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], where: str, add_generation_prompt: bool
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(turns),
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

    @property
    def _describes_tools(self) -> bool:
        return not self.is_hermes or "<tools>" in self._template

    @cached_property
    def _own_format(self) -> CallFormat | None:
        """The format in which the chat template writes a call. None if it shows no tools, or the format is unknown."""
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
        tools = [{"type": "function", "function": {"name": "probe", "description": _PROBE, "parameters": parameters}}]
        call = {"type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
        turns: list[Message] = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            prompt = self._apply(turns[:1], {"tools": tools}, "", add_generation_prompt=True)
            turn = self._apply(turns, {"tools": tools}, "", add_generation_prompt=False)
            plain = self._apply([turns[0], {"role": "assistant", "content": _PROBE}], {}, "", False)
        except UserError:
            return None
        ending = plain.rpartition(_PROBE)[2]
        turn = turn[len(commonprefix([prompt, turn])) :].removesuffix(ending)  # noqa: RUF071 (these are no paths)
        known = (each for each in TEMPLATE_FORMATS if each.calls_in(turn) == [Call("probe", {"key": "value"})])
        return next(known, None) if _PROBE in prompt else None

    @cached_property
    def _markers(self) -> list[str]:
        try:
            frame = self._apply([{"role": "user", "content": _PROBE}], {}, "", add_generation_prompt=True)
        except UserError:  # it needs a variable, or a system turn
            frame = ""
        special = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        own = (token for token in special if token in frame and "think" not in token)
        return [*sorted(own, key=frame.index), *_COMMON_MARKERS]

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
