"""Writes the tables of arguments in migrating.md. Run `python docs/migrating.py` after changing config/peers/."""

from collections.abc import Iterator
from pathlib import Path

from hybrid_grpo.config.peers.megatron import MEGATRON
from hybrid_grpo.config.peers.swift import SWIFT
from hybrid_grpo.config.peers.swift_common import COMMON
from hybrid_grpo.config.peers.table import Argument, Status, Table
from hybrid_grpo.config.peers.training_arguments import TRAINING_ARGUMENTS
from hybrid_grpo.config.peers.trl import TRL

PAGE = Path(__file__).with_suffix(".md")
MARK = "<!-- `python docs/migrating.py` writes the rest of this page, from hybrid_grpo/config/peers/. -->"
HEADERS = {
    Status.TRANSLATED: "| Translated | Becomes |",
    Status.UNSUPPORTED: "| Not supported (accepted values in brackets) | Why, and what to do |",
    Status.NO_EFFECT: "| No effect | Why |",
}


def page() -> str:
    inherited = ", ".join(f"`{name}`" for name in sorted(COMMON.keys() & TRAINING_ARGUMENTS.keys()))
    sections = [
        _section(
            "transformers' `TrainingArguments`",
            "`swift rlhf` and `GRPOConfig` take these. Where a later table has the same name, that row counts.",
            TRAINING_ARGUMENTS,
        ),
        _section("`swift rlhf` and `megatron rlhf`", "Both programs take these.", COMMON, TRAINING_ARGUMENTS),
        _section("Only `swift rlhf`", "`hybrid-grpo train` takes these.", SWIFT, COMMON, TRAINING_ARGUMENTS),
        _section("Only `megatron rlhf`", f"Of `TrainingArguments`, it takes only {inherited}.", MEGATRON, COMMON),
        _section(
            "Only TRL", "`GRPOConfig` takes these, of which a few are from older releases.", TRL, TRAINING_ARGUMENTS
        ),
    ]
    prose = PAGE.read_text().partition(MARK)[0]
    return "\n".join([f"{prose}{MARK}", *(line for section in sections for line in section), ""])


def _section(title: str, introduction: str, rows: Table, *listed: Table) -> Iterator[str]:
    """Yield the lines about the rows that are in none of the `listed` tables."""
    own = [row for name, row in sorted(rows.items()) if all(table.get(name) is not row for table in listed)]
    same = ", ".join(_name(row) for row in own if row.status is Status.SAME)
    yield from ["", f"### {title}", "", introduction, "", f"Implemented under the same name: {same}."]
    for status, header in HEADERS.items():
        names: dict[str, list[str]] = {}
        for row in (row for row in own if row.status is status):
            names.setdefault(row.note, []).append(_name(row))
        yield from ["", header, "| --- | --- |"]
        yield from (f"| {', '.join(group)} | {_text(note, status)} |" for note, group in names.items())


def _name(row: Argument) -> str:
    values = [str(value) for value in row.neutral if value is not None and row.status is Status.UNSUPPORTED]
    return f"`{row.name}`" + (f" ({', '.join(values)})" if values else "")


def _text(note: str, status: Status) -> str:
    """Return a note as a table's cell. A refusal's note is plain text that continues the error message."""
    if status is Status.TRANSLATED:
        return note
    first = note.split()[0]
    keeps_case = not first.isalpha() or not first.islower()  # a flag, or a name such as vLLM
    return (note if keeps_case else note[0].upper() + note[1:]).replace("*", r"\*") + "."


if __name__ == "__main__":
    PAGE.write_text(page())
