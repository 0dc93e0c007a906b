"""How a dataset is named: [hf::]name[:subset1/subset2][@split][#rows]."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from hybrid_grpo.runtime.errors import UserError

_FORM = "Write name[:subset][@split][#rows], as in openai/gsm8k:main@test#100."
_PARTS = re.compile(r"(?P<name>.+?)(?::(?P<subsets>[^:@]+))?(?:@(?P<split>[^:@/]+))?")


@dataclass(frozen=True)
class DatasetSpec:
    flag: str
    text: str  # as the user typed it
    name: str
    subsets: tuple[str, ...] = ()
    split: str | None = None
    count: int | None = None

    @classmethod
    def parse(cls, flag: str, text: str) -> "DatasetSpec":
        """A path that exists is taken whole, whatever signs it holds."""
        if text.startswith("ms::"):
            raise UserError(f"{flag} {text}: ModelScope is not read. Give the Hugging Face name, or download it first.")
        name, count = os.path.expanduser(text.removeprefix("hf::")), None  # noqa: PTH111 (Path's raises on ~unknown)
        if not _exists(name) and "#" in Path(name).name:
            name, _, digits = name.rpartition("#")
            if not digits.isdecimal() or not (count := int(digits)):
                raise UserError(f"{flag} {text}: a number of rows over 0 must follow the #. {_FORM}")
        if not name.strip():
            raise UserError(f"{flag} has an empty value. Give a JSONL file or a Hugging Face dataset.")
        parts = _PARTS.fullmatch(name)
        if parts is None or _exists(name):
            return cls(flag, text, name, count=count)
        subsets = tuple(parts["subsets"].split("/")) if parts["subsets"] else ()
        return cls(flag, text, parts["name"], subsets, parts["split"], count)

    def __str__(self) -> str:
        return f"{self.flag} {self.text}"


def _exists(name: str) -> bool:
    return os.path.exists(name)  # noqa: PTH110 (Path's raises on a name that is too long)
