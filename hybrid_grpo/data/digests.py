"""Fingerprints of datasets, by which a resumed run notices one that changed under its name."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable
from datetime import date, time, timedelta
from decimal import Decimal

from hybrid_grpo.runtime.records import Prompt


def digests(prompts: Iterable[Prompt]) -> dict[str, str]:
    """By dataset: of its rows' places and columns, however the file spells them."""
    hashes: defaultdict[str, hashlib.blake2b] = defaultdict(lambda: hashlib.blake2b(digest_size=16))
    for prompt in prompts:
        columns = sorted(prompt.columns.items(), key=lambda column: column[0])
        hashes[prompt.dataset].update(json.dumps([prompt.row, columns], skipkeys=True, default=_text).encode())
    return {name: found.hexdigest() for name, found in hashes.items()}


def _text(value: object) -> str:
    """Arrow's other scalars by value. Any other object's text may hold its address."""
    return str(value) if isinstance(value, bytes | date | time | timedelta | Decimal) else type(value).__name__
