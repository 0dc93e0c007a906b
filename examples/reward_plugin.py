"""A reward plugin in each of the three forms. To try them:

hybrid-grpo score FILE --external_plugins examples/reward_plugin.py \\
    --reward_funcs names_the_answer finished compute_score
"""

import re
from typing import Any

from swift.rewards import ORM, orms  # hybrid-grpo supplies this module


def names_the_answer(completions: list[str], answer: list[Any]) -> list[float]:
    """A function of a batch. Each argument is a list with an entry per completion, and `answer` is a column."""
    return [float(str(right) in text) for text, right in zip(completions, answer, strict=True)]


class Finished(ORM):
    """A class, as in ms-swift. `self.args` has every setting."""

    def __call__(self, completions: list[str], response_token_ids: list[list[int]], **others: Any) -> list[float]:
        return [float(len(ids) < self.args.max_completion_length) for ids in response_token_ids]


orms["finished"] = Finished


def compute_score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> dict[str, float]:
    """A function of one completion, as in verl. It runs in a worker, under --reward_timeout."""
    numbers = re.findall(r"-?\d+", solution_str)
    return {"score": float(numbers[-1:] == [str(ground_truth)]), "numbers": len(numbers)}
