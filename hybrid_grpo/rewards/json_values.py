"""Turns what a row or a reward holds into JSON values of a bounded size, for the logs."""

import json
import math
from collections.abc import Mapping
from typing import Any

MAX_CHARACTERS = 32_000  # of one value. A row's test cases can take megabytes, and are logged with every completion.
_MAX_DEPTH = 64  # a reward's object may contain itself


def to_json_value(value: Any, depth: int = 0) -> Any:
    """Return the value with arrays as lists, NaN and infinity as None, and any other object as its text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or type(value) in (str, int, bool):  # a subclass, such as a plugin's enum, may not unpickle
        return value
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(key): to_json_value(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [to_json_value(each, depth + 1) for each in value]
    return f"{value}"


def as_text(value: Any) -> str:
    """Return a JSON value as text: a string as it is, and anything else encoded."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_too_long(value: Any) -> bool:
    return len(as_text(value)) > MAX_CHARACTERS


def shortened(value: Any) -> Any:
    """Return a JSON value as it is, or if it is too long, the start and the end of its text."""
    if not is_too_long(value):
        return value
    text, half = as_text(value), MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
