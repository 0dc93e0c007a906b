"""Reads a row's tools, and writes tools, calls and results in the Hermes format for a template that has none."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from hybrid_grpo.data.messages import as_written
from hybrid_grpo.errors import UserError

RESULT_ROLES = ("tool", "tool_response")
_TOOLS_PROMPT = """# Tools

These functions are at your service, each described by a JSON schema:
<tools>
{schemas}
</tools>

To call one, write its name and its arguments as JSON, in this form:
<tool_call>
{{"name": <function-name>, "arguments": <args-json-object>}}
</tool_call>"""


def tools_in(columns: Mapping[str, Any]) -> Any:
    """Return a row's column `tools` as it was written, or None."""
    return as_written(columns, columns.get("tools"))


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


def with_parsed_arguments(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a message whose calls have dicts as arguments, which chat templates need. OpenAI's have JSON text."""
    if not message.get("tool_calls"):
        return message
    return {**message, "tool_calls": [{**call, "function": _function_of(call)} for call in message["tool_calls"]]}


def _function_of(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    return {"name": function.get("name"), "arguments": _try_parse(function.get("arguments", {}))}


def _with_calls_as_text(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not message.get("tool_calls"):
        return message
    calls = map(_function_of, message["tool_calls"])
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
