"""Tools, their calls and their results, in the Hermes format."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from hybrid_grpo.errors import UserError

TAGS = ("<tool_call>", "</tool_call>")
RESULT_ROLES = ("tool", "tool_response")
_BLOCK = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.DOTALL)
_ACTION = re.compile(r"Action:([^\n]*?)\s*Action Input:(.*?)(?=Observation:|Action:|\Z)", re.DOTALL)
_MANUAL = """# Tools

These functions are at your service, each described by a JSON schema:
<tools>
{schemas}
</tools>

To call one, write its name and its arguments as JSON, in this form:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""


def schemas(tools: Any, where: str) -> list[dict[str, Any]]:
    """From a row's `tools`: a list or its JSON, of functions with or without OpenAI's wrapping."""
    if tools is None or tools == "" or tools != tools:  # pandas writes NaN for an empty cell
        return []
    found = _parsed(tools)
    found = [_parsed(tool) for tool in found] if isinstance(found, list | tuple) else [found]
    found = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in found]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in found):
        raise UserError(
            f"{where}: tools is {tools!r:.80}. Give a list of function schemas, each with a name, or its JSON."
        )
    return [{"type": "function", "function": function} for function in found]


def with_manual(messages: Sequence[Mapping[str, Any]], tools: Sequence[Any]) -> list[Mapping[str, Any]]:
    """For a model whose own template can't describe tools."""
    manual = _MANUAL.format(schemas="\n".join(map(_json, tools)))
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{manual}"}, *messages[1:]]
    return [{"role": "system", "content": manual}, *messages]


def as_plain_turns(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Calls become the assistant's text, and results that follow each other one turn of the user."""
    turns: list[Mapping[str, Any]] = []
    for are_results, members in groupby(messages, lambda message: message["role"] in RESULT_ROLES):
        if are_results:
            blocks = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in members)
            turns.append({"role": "user", "content": "\n".join(blocks)})
        else:
            turns += map(_with_calls_as_text, members)
    return turns


def calls_in(text: str) -> list[tuple[str, str]]:
    """Each call's name, and its arguments as text. ReAct's form counts only where there is no well-formed block."""
    blocks = (_parsed(block) for block in _BLOCK.findall(text))
    calls = [
        (str(block["name"]), block["arguments"] if isinstance(block["arguments"], str) else _json(block["arguments"]))
        for block in blocks
        if isinstance(block, dict) and block.keys() >= {"name", "arguments"}
    ]
    return calls or [(name.strip(), arguments.strip()) for name, arguments in _ACTION.findall(text)]


def _with_calls_as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not message.get("tool_calls"):
        return message
    functions = (call.get("function", call) for call in message["tool_calls"])
    calls = ({"name": each.get("name"), "arguments": _parsed(each.get("arguments", {}))} for each in functions)
    parts = [message["content"], *(f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def _parsed(value: Any) -> Any:
    """What is no JSON text stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
