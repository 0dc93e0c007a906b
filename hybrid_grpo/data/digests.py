"""Fingerprints of datasets, by which a resumed run notices one that changed under its name."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any


class Digests:
    """From each row's dataset, place and columns: how the file spells them makes no difference."""

    def __init__(self) -> None:
        self._hashes: defaultdict[str, hashlib.blake2b] = defaultdict(lambda: hashlib.blake2b(digest_size=16))
        self._encoder = json.JSONEncoder(skipkeys=True, default=_text)

    def add(self, dataset: str, index: int, columns: Mapping[str, Any]) -> None:
        ordered = sorted(columns.items(), key=lambda column: column[0])
        self._hashes[dataset].update(self._encoder.encode([index, ordered]).encode())

    @property
    def by_dataset(self) -> dict[str, str]:
        return {name: found.hexdigest() for name, found in self._hashes.items()}


def digests(rows: Iterable[tuple[str, int, Mapping[str, Any]]]) -> dict[str, str]:
    found = Digests()
    for row in rows:
        found.add(*row)
    return found.by_dataset


def _text(value: object) -> str:
    """Arrow's other scalars by value. Any other object's text may hold its address."""
    return str(value) if isinstance(value, bytes | date | time | timedelta | Decimal) else type(value).__name__
