"""A row of a dataset, before it becomes a prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    columns: Mapping[str, Any]
    where: str  # such as "train.jsonl, line 3"
