"""The text that --system stands for."""

import os
from pathlib import Path

from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.text import read_text


def system_prompt(value: str | None) -> str | None:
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
