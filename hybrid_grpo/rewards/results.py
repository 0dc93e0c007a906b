"""Checks what a reward returned."""

import math
from collections.abc import Mapping
from typing import Any

from hybrid_grpo.rewards.reward import Outcome, RewardError


def listed(name: str, result: Any, count: int) -> list[Any]:
    values = result.tolist() if hasattr(result, "tolist") else result  # arrays and tensors
    if not isinstance(values, list | tuple):
        raise RewardError(f"The reward {name} returned {result!r:.60}. Return a list with one number per completion.")
    if len(values) != count:
        raise RewardError(
            f"The reward {name} returned {len(values)} values for {count} completions. Return one for each."
        )
    return list(values)


def outcome_of(name: str, result: Any, where: str) -> Outcome:
    """`result` is a number, None, or verl's dict of a score and other values."""
    if not (isinstance(result, Mapping) and "score" in result):
        return Outcome(_reward(name, result, where))
    others = {f"rewards/{name}/{key}/mean": value for key, value in result.items() if key != "score"}
    return Outcome(_reward(name, result["score"], where), metrics=finite_numbers(others))


def finite_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    numbers = {key: _number(value) for key, value in values.items()}
    return {key: number for key, number in numbers.items() if number is not None and math.isfinite(number)}


def _reward(name: str, value: Any, where: str) -> float | None:
    if value is None:
        return None
    number = _number(value)
    if number is None or math.isinf(number):
        raise RewardError(
            f"The reward {name} returned {value!r:.60} for a completion of {where}. "
            "Return a finite number, a dict that has one as its score, or None where the reward doesn't apply."
        )
    return None if math.isnan(number) else number


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last from a tensor of several numbers
        return None
