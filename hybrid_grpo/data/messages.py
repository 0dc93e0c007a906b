"""Turns a row's columns into chat messages, following --columns and --system."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybrid_grpo.data.rows import Row
from hybrid_grpo.errors import UserError, did_you_mean, notify
from hybrid_grpo.files import read_text

_ABSENT = object()

type Message = dict[str, Any]

# In order of precedence. Chat datasets often keep the bare question beside the conversation made from it,
# so only two columns of one tier are ambiguous.
_SHAREGPT = ("conversations", "conversation")
_PROMPT_TIERS = (("messages",), ("prompt",), ("question", "problem", "query", "instruction"), _SHAREGPT)
PROMPT_COLUMNS = tuple(name for tier in _PROMPT_TIERS for name in tier)
_RESPONSES = ("response", "completion", "output", "solution", "answer")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}


class ArrowColumns(dict[str, Any]):
    """The columns of a row from Parquet or `datasets`. Arrow gives each nested dict the keys of all, with nulls."""


def as_written(columns: Mapping[str, Any], value: Any) -> Any:
    """Return a value from these columns without the keys that Arrow has added."""
    if isinstance(columns, ArrowColumns) and isinstance(value, dict):
        return {key: as_written(columns, inner) for key, inner in value.items() if inner is not None}
    if isinstance(columns, ArrowColumns) and isinstance(value, list):
        return [as_written(columns, inner) for inner in value]
    return value


class ColumnMap:
    """Applies --columns. One map serves all of a run's datasets, so a name has to occur in only one of them."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names
        self._unfound = dict.fromkeys(names)
        self._offered: dict[str, None] = {}  # what the rows had instead
        self._replaced: dict[str, str] = {}

    def notify_about_replaced_columns(self) -> None:
        for old, where in self._replaced.items():
            notify(f"--columns: {self._names[old]} replaces a column of that name with {old} (first: {where}).")

    def apply(self, row: Row) -> Row:
        """Return the row with its columns renamed. A value at a dotted path is copied, and its column is kept."""
        if not self._names:
            return row
        kept, made, origins = dict(row.columns), dict[str, Any](), dict[str, str]()
        for old, new in self._names.items():
            if (key := _find_key(row.columns, old)) is not None:
                value = row.columns[key]
                kept.pop(key, None)
            elif (value := _get_nested(row.columns, old)) is _ABSENT:
                continue
            self._unfound.pop(old, None)
            if is_blank(made.get(new)):
                made[new], origins[new] = value, old
            elif not is_blank(value):
                raise UserError(f"{row.where}: --columns makes both {origins[new]} and {old} into {new}. Keep one.")
        for new, value in made.items():
            if not is_blank(kept.get(new)) and (is_blank(value) or kept[new] != value):
                self._replaced.setdefault(origins[new], row.where)
        if self._unfound and len(self._offered) < 100:
            self._offered |= dict.fromkeys(_paths(row.columns))
        return Row((ArrowColumns if isinstance(row.columns, ArrowColumns) else dict)(kept | made), row.where)

    def check_found(self) -> None:
        """Raise UserError if no row had one of the columns to rename."""
        for old in self._unfound:
            raise UserError(
                f"--columns: no row has {old}.{did_you_mean(old, self._offered)} Columns found: "
                f'{", ".join(self._offered)}. Write each pair as "name in the file": "new name".'
            )


def _find_key(columns: Mapping[str, Any], name: str) -> str | None:
    if name in columns:
        return name
    return next((key for key in columns if str(key).strip().lower() == name.strip().lower()), None)


def _get_nested(value: Any, path: str) -> Any:
    for part in path.split("."):
        if isinstance(value, Mapping) and (key := _find_key(value, part)) is not None:
            value = value[key]
        elif isinstance(value, list) and part.removeprefix("-").isdecimal() and -len(value) <= int(part) < len(value):
            value = value[int(part)]
        else:
            return _ABSENT
    return value


def _paths(columns: Mapping[str, Any]) -> list[str]:
    inner = [f"{name}.{key}" for name, value in columns.items() if isinstance(value, Mapping) for key in value]
    return [*map(str, columns), *inner]


def system_prompt(value: str | None) -> str | None:
    """Return the system prompt that --system gives, as text or as a .txt file."""
    if not value:
        return None
    # os.path, because pathlib raises on a prompt that is too long for a file name or starts with "~word".
    path = os.path.expanduser(value)  # noqa: PTH111
    is_file = os.path.isfile(path)  # noqa: PTH113
    if not value.lower().endswith(".txt"):
        if is_file:
            raise UserError(f"--system {value} names a file, but only .txt files are read. Rename it to end in .txt.")
        return value.replace("\\n", "\n")
    if not is_file:
        raise UserError(f"--system {value}: no such file. Give an existing .txt file, or the prompt's text itself.")
    text = read_text(Path(path))
    if not text.strip():
        raise UserError(f"--system {value} is empty. Write the system prompt in it, or leave the flag out.")
    return text


def conversation(
    row: Row, system: str | None, column: str | None = None, *, may_be_empty: bool = False
) -> tuple[Message, ...]:
    """Return a row's prompt as chat messages, without final assistant turns. If `column` is given, no other is read.

    With `may_be_empty`, a prompt that has no user turn gets an empty one, for an environment's first observation.
    """
    has_prompt = _find_columns(row, *([column.strip().lower()] if column else PROMPT_COLUMNS))
    messages = _messages(row, column) if has_prompt or not may_be_empty else []
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    questions = [message["content"] for message in messages if message["role"] == "user"]
    if may_be_empty and not questions:
        messages.append({"role": "user", "content": ""})
    if not may_be_empty and not any(map(str.strip, questions)):
        raise UserError(f"{row.where}: the prompt has no user turn with text in it. Add one, or remove the row.")
    if not column and (own := _find_columns(row, "system", "system_prompt")):
        system = _text(row, own[0])
    if system is not None and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    return tuple(messages)


def response(row: Row) -> Message:
    """Return the assistant's answer in an SFT row."""
    last = (_messages(row) or [{"role": None}])[-1]
    if last["role"] != "assistant" and (
        found := [column for name in _RESPONSES for column in _find_columns(row, name)]
    ):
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
    """Return whether the row's prompt is a string, and not a conversation."""
    found = _prompt_column(row, column)
    return not isinstance(row.columns[found], list) and not _holds_turns(found, column)


def turns_in(text: str, column: str, where: str) -> list[Any]:
    """Parse a conversation that a table's cell holds as JSON."""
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
    """Return whether a column must hold a conversation. --prompt_column may name a text column called conversation."""
    return column.strip().lower() in (("messages",) if named else ("messages", *_SHAREGPT))


def _find_columns(row: Row, *names: str) -> list[str]:
    """Return the row's non-empty columns that have one of these names, ignoring case."""
    return [name for name, value in row.columns.items() if name.strip().lower() in names and not is_blank(value)]


def is_blank(value: Any) -> bool:
    return value is None or value == "" or value != value  # pandas writes NaN for an empty cell


def _prompt_column(row: Row, named: str | None = None) -> str:
    tiers = ((named.strip().lower(),),) if named else _PROMPT_TIERS
    for tier in tiers:
        if found := _find_columns(row, *tier):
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
    parts = [column, *_find_columns(row, "input")] if kind == "instruction" else [column]
    return [{"role": "user", "content": "\n".join(_text(row, part) for part in parts)}]


def _text(row: Row, column: str) -> str:
    value = row.columns[column]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise UserError(f"{row.where}: {column} must be text, not {value!r:.60}. Write it as a string.")
    return str(value)


def _message(row: Row, column: str, written: Any) -> Message:
    turn = _to_openai_form(written) if isinstance(written, dict) and written.get("role") not in _ROLES else written
    # Templates skip a role that they don't know, and print a list of content parts as Python code.
    if isinstance(turn, dict) and turn.get("role") in _ROLES:
        content = "" if turn.get("content") is None and turn.get("tool_calls") else turn.get("content")
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        if isinstance(content, str):
            # Arrow gives every turn the keys of all turns, and templates test whether a key is there.
            kept = {key: as_written(row.columns, value) for key, value in turn.items() if value is not None}
            return kept | {"content": content}
    raise UserError(
        f"{row.where}: {column} has the turn {written!r:.80}. "
        f'Write each turn as {{"role": ..., "content": "text"}}, with a role among {", ".join(_ROLES)}.'
    )


def _to_openai_form(turn: Message) -> Message:
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    others = {key: value for key, value in turn.items() if key not in ("from", "value")}
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    return others | {"role": _SHAREGPT_ROLES.get(role, role), "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
