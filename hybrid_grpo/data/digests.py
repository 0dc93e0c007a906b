"""Fingerprints of datasets, by which a resumed run notices one that changed under its name."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any


def digests(rows: Iterable[tuple[str, int, Mapping[str, Any]]]) -> dict[str, str]:
    """By dataset, from each row's dataset, place and columns: how the file spells them makes no difference."""
    hashes: defaultdict[str, hashlib.blake2b] = defaultdict(lambda: hashlib.blake2b(digest_size=16))
    for dataset, index, columns in rows:
        ordered = sorted(columns.items(), key=lambda column: column[0])
        hashes[dataset].update(json.dumps([index, ordered], skipkeys=True, default=_text).encode())
    return {name: found.hexdigest() for name, found in hashes.items()}


def _text(value: object) -> str:
    """Arrow's other scalars by value. Any other object's text may hold its address."""
    return str(value) if isinstance(value, bytes | date | time | timedelta | Decimal) else type(value).__name__
