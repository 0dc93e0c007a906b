"""From a row's columns to the messages that the model is shown."""

import json
from typing import Any

from hybrid_grpo.data.row import Row
from hybrid_grpo.runtime.errors import UserError

type Message = dict[str, Any]

# In order of precedence. Chat datasets often keep the bare question beside the conversation made from it,
# so only two columns of one tier are ambiguous.
_SHAREGPT = ("conversations", "conversation")
_PROMPT_TIERS = (("messages",), ("prompt",), ("question", "problem", "query", "instruction"), _SHAREGPT)
PROMPT_COLUMNS = tuple(name for tier in _PROMPT_TIERS for name in tier)
_RESPONSES = ("response", "completion", "output", "solution", "answer")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}


def conversation(row: Row, system: str | None, column: str | None = None) -> tuple[Message, ...]:
    """With a `column`, no other is read."""
    messages = _messages(row, column)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise UserError(f"{row.where}: the prompt has no user turn with text in it. Add one, or remove the row.")
    if not column and (own := _filled(row, "system", "system_prompt")):
        system = _text(row, own[0])
    if system is not None and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    return tuple(messages)


def response(row: Row) -> Message:
    """The answer that a demonstration gives to the row's conversation."""
    last = (_messages(row) or [{"role": None}])[-1]
    if last["role"] != "assistant" and (found := [column for name in _RESPONSES for column in _filled(row, name)]):
        value = row.columns[found[0]]
        is_chat = isinstance(value, list) and len(value) == 1
        last = _message(row, found[0], value[0]) if is_chat else {"role": "assistant", "content": _text(row, found[0])}
    if last["role"] != "assistant" or not (last["content"].strip() or last.get("tool_calls")):
        raise UserError(
            f"{row.where}: there is no answer to learn from. End the messages with an assistant turn, "
            f"or put it in one of: {', '.join(_RESPONSES)}."
        )
    return last


def has_plain_prompt(row: Row, column: str | None = None) -> bool:
    found = _prompt_column(row, column)
    return not isinstance(row.columns[found], list) and not _holds_turns(found, column)


def turns_in(text: str, column: str, where: str) -> list[Any]:
    """A table's cell can hold a conversation only as JSON."""
    try:
        if isinstance(turns := json.loads(text), list):
            return turns
    except (ValueError, RecursionError):
        pass
    raise UserError(
        f"{where}: {column} must be a list of turns, not {text!r:.60}. "
        "Write it as JSON, with double quotes. For plain text, use the column prompt."
    )


def _holds_turns(column: str, named: str | None) -> bool:
    """--prompt_column may name a column of text that is called conversation."""
    return column.strip().lower() in (("messages",) if named else ("messages", *_SHAREGPT))


def _filled(row: Row, *names: str) -> list[str]:
    """The row's columns that have one of these names, in any case, and a value."""
    return [name for name, value in row.columns.items() if name.strip().lower() in names and not is_blank(value)]


def is_blank(value: Any) -> bool:
    return value is None or value == "" or value != value  # pandas writes NaN for an empty cell


def _prompt_column(row: Row, named: str | None = None) -> str:
    tiers = ((named.strip().lower(),),) if named else _PROMPT_TIERS
    for tier in tiers:
        if found := _filled(row, *tier):
            break
    if len(found) == 1:
        return found[0]
    columns = f"Columns found: {', '.join(row.columns) or 'none'}."
    if found:
        raise UserError(
            f"{row.where}: {' and '.join(found)} could each be the prompt. {columns} Name one with --prompt_column."
        )
    known = ", ".join(name for tier in tiers for name in tier)
    raise UserError(
        f"{row.where}: the prompt is missing or empty. {columns} Put it in one of: {known}. "
        """--columns '{"its name": "prompt"}' renames a column."""
    )


def _messages(row: Row, named: str | None = None) -> list[Message]:
    column = _prompt_column(row, named)
    value, kind = row.columns[column], column.strip().lower()
    if _holds_turns(column, named) and not isinstance(value, list):
        value = turns_in(str(value), column, row.where)
    if isinstance(value, list):
        return [_message(row, column, turn) for turn in value]
    parts = [column, *_filled(row, "input")] if kind == "instruction" else [column]
    return [{"role": "user", "content": "\n".join(_text(row, part) for part in parts)}]


def _text(row: Row, column: str) -> str:
    value = row.columns[column]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(f"{row.where}: {column} must be text, not {value!r:.60}. Write it as a string.")
    return str(value)


def _message(row: Row, column: str, written: Any) -> Message:
    turn = _in_openai_form(written) if isinstance(written, dict) and written.get("role") not in _ROLES else written
    # Templates skip a role that they don't know, and print a list of content parts as Python code.
    if isinstance(turn, dict) and turn.get("role") in _ROLES:
        content = "" if turn.get("content") is None and turn.get("tool_calls") else turn.get("content")
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if isinstance(content, str):
            # Arrow gives every turn the keys of all turns, and templates test whether a key is there.
            return {key: value for key, value in turn.items() if value is not None} | {"content": content}
    raise UserError(
        f"{row.where}: {column} has the turn {written!r:.80}. "
        f'Write each turn as {{"role": ..., "content": "text"}}, with a role among {", ".join(_ROLES)}.'
    )


def _in_openai_form(turn: Message) -> Message:
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    others = {key: value for key, value in turn.items() if key not in ("from", "value")}
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    return others | {"role": _SHAREGPT_ROLES.get(role, role), "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
