"""Checks what a reward returned."""

import math
from typing import Any

from hybrid_grpo.rewards.reward import Batch, place
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Prompt


def checked_values(name: str, result: Any, batch: Batch) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result  # arrays and tensors
    if not isinstance(values, list | tuple):
        raise UserError(f"The reward {name} returned {result!r:.60}. Return a list with one number per completion.")
    if len(values) != len(batch):
        raise UserError(
            f"The reward {name} returned {len(values)} values for {len(batch)} completions. Return one for each."
        )
    return [_checked(name, value, prompt) for value, (prompt, _) in zip(values, batch, strict=True)]


def _checked(name: str, value: Any, prompt: Prompt) -> float | None:
    if value is None:
        return None
    try:
        number = None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = None
    if number is None or math.isinf(number):
        raise UserError(
            f"The reward {name} returned {value!r:.60} for a completion of {place(prompt)}. "
            "Return a finite number, or None where the reward doesn't apply."
        )
    return None if math.isnan(number) else number
