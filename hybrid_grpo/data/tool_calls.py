"""The formats in which models call tools, as response templates for transformers' `parse_response`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

type Field = Mapping[str, Any]  # of a response template


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any  # a dict, if the model followed its format


@dataclass(frozen=True)
class CallFormat:
    """A format of tool calls. Each call is parsed on its own, so that a malformed one doesn't hide the others."""

    blocks: Field  # finds the text of each call in a turn
    call: Field  # parses that text
    example: str  # shown to a model whose call is malformed

    def split(self, text: str) -> tuple[str, list[str]]:
        """Return a turn's text outside its calls, and the text of each call."""
        found = _parse(text, {"content": {"repeats": True}, "blocks": {**self.blocks, "repeats": True}})
        return "\n".join(filter(None, found.get("content", ()))), found.get("blocks", [])

    def parse(self, block: str, tools: Sequence[Any] = ()) -> Call | None:
        """Parse one call, and cast its arguments to the types in `tools`. Returns None if it is malformed."""
        try:
            function = _parse(block, {"call": self.call}, tools)["call"]["function"]
            return Call(str(function["name"]), function["arguments"])
        except (ValueError, KeyError, RecursionError):
            return None

    def calls_in(self, text: str, tools: Sequence[Any] = ()) -> list[Call]:
        """Return the well-formed calls of a turn."""
        return [call for block in self.split(text)[1] if (call := self.parse(block, tools))]


def _parse(text: str, fields: Mapping[str, Field], tools: Sequence[Any] = ()) -> dict[str, Any]:
    # The anchor is required, but is looked for only in a prefix.
    return parse_response(text, {"start_anchor": "\0", "fields": fields}, prefix="", tools=list(tools))


def _call(name: str, arguments: str) -> Field:
    return {"transform": {"function": {"name": name, "arguments": arguments}}}


def _tagged_call(start: str, argument: str) -> Field:
    parser = {"tag_pattern": argument, "value_parser": {"name": "text", "args": {"strip": False}}}
    return {"open_pattern": start, "content": "xml-inline", "content_args": parser, **_call("{name}", "{content}")}


_IN_TAGS = {"open": "<tool_call>", "close_pattern": "</tool_call>|(?=<tool_call>)"}

HERMES = CallFormat(
    _IN_TAGS,
    {"content": "json", **_call("{content.name}", "{content.arguments}")},
    '<tool_call>\n{"name": "NAME", "arguments": {"KEY": VALUE}}\n</tool_call>',
)
QWEN_XML = CallFormat(
    _IN_TAGS,
    _tagged_call(
        r"\A<function=(?P<name>[^>\n]+)>(?=.*</function>\Z)",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",  # indentation is part of a value
    ),
    "<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>",
)
GLM = CallFormat(
    _IN_TAGS,
    _tagged_call(
        r"\A(?P<name>[\w.-]+)\s*(?=<arg_key>.*</arg_value>\Z|\Z)",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "<tool_call>NAME\n<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n</tool_call>",
)
LLAMA = CallFormat(
    {"open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{.*"parameters")'},  # a call is the whole turn
    {"content": "json", **_call("{content.name}", "{content.parameters}")},
    '{"name": "NAME", "parameters": {"KEY": VALUE}}',
)
TEMPLATE_FORMATS = (HERMES, QWEN_XML, GLM, LLAMA)

_REACT = CallFormat(
    {"open": "Action:", "close_pattern": "(?=Observation:|Action:)"},
    {"open_pattern": r"\A(?P<name>[^\n]*?)\s*Action Input:", **_call("{name}", "{content}")},
    "Action: NAME\nAction Input: VALUE",
)


def calls_in(text: str, asked: CallFormat = HERMES, tools: Sequence[Any] = ()) -> list[Call]:
    """Return a turn's calls for a scheduler: those in the `asked` format, or else in Hermes', or else in ReAct's."""
    own = asked.calls_in(text, tools) if asked != HERMES else []
    return own or HERMES.calls_in(text) or _REACT.calls_in(text)
