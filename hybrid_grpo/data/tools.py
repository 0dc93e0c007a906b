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
_TOOLS_PROMPT = """# Tools

These functions are at your service, each described by a JSON schema:
<tools>
{schemas}
</tools>

To call one, write its name and its arguments as JSON, in this form:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""


def schemas(tools: Any, where: str) -> list[dict[str, Any]]:
    """Return a row's `tools` as OpenAI schemas. Accepts a list or its JSON, with or without OpenAI's wrapper."""
    if tools is None or tools == "" or tools != tools:  # pandas writes NaN for an empty cell
        return []
    found = _try_parse(tools)
    found = [_try_parse(tool) for tool in found] if isinstance(found, list | tuple) else [found]
    found = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in found]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in found):
        raise UserError(
            f"{where}: tools is {tools!r:.80}. Give a list of function schemas, each with a name, or its JSON."
        )
    return [{"type": "function", "function": function} for function in found]


def with_manual(messages: Sequence[Mapping[str, Any]], tools: Sequence[Any]) -> list[Mapping[str, Any]]:
    """Describe the tools in the system prompt, for a model whose chat template can't."""
    manual = _TOOLS_PROMPT.format(schemas="\n".join(map(_to_json, tools)))
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{manual}"}, *messages[1:]]
    return [{"role": "system", "content": manual}, *messages]


def as_plain_turns(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Turn tool calls into assistant text, and consecutive tool results into one user turn."""
    turns: list[Mapping[str, Any]] = []
    for are_results, members in groupby(messages, lambda message: message["role"] in RESULT_ROLES):
        if are_results:
            blocks = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in members)
            turns.append({"role": "user", "content": "\n".join(blocks)})
        else:
            turns += map(_with_calls_as_text, members)
    return turns


def calls_in(text: str) -> list[tuple[str, str]]:
    """Return each tool call's name and arguments. The ReAct format counts only if there is no valid Hermes block."""
    blocks = (_try_parse(block) for block in _BLOCK.findall(text))
    calls = [
        (
            str(block["name"]),
            block["arguments"] if isinstance(block["arguments"], str) else _to_json(block["arguments"]),
        )
        for block in blocks
        if isinstance(block, dict) and block.keys() >= {"name", "arguments"}
    ]
    return calls or [(name.strip(), arguments.strip()) for name, arguments in _ACTION.findall(text)]


def _with_calls_as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not message.get("tool_calls"):
        return message
    functions = (call.get("function", call) for call in message["tool_calls"])
    calls = ({"name": each.get("name"), "arguments": _try_parse(each.get("arguments", {}))} for each in functions)
    parts = [message["content"], *(f"<tool_call>\n{_to_json(call)}\n</tool_call>" for call in calls)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}


def _try_parse(value: Any) -> Any:
    """Parse JSON text. Any other value is returned unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
