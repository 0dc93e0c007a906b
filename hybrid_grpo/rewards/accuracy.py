"""Whether a completion's final answer equals its row's gold answer."""

from collections.abc import Sequence
from typing import Any

from hybrid_grpo.rewards.answers import final_answer, gold_answer
from hybrid_grpo.rewards.equality import same_answer
from hybrid_grpo.rewards.reward import missing_column, place
from hybrid_grpo.runtime.records import Prompt

_GOLD_COLUMNS = ("solution", "answer")


def is_right(prompt: Prompt, completion: str) -> bool | None:
    """None where the gold can't be parsed."""
    gold = _gold(prompt)
    if gold is None:
        return None
    answer = final_answer(completion)
    return answer is not None and same_answer(gold, answer)


def check_golds(reward: str, prompts: Sequence[Prompt]) -> list[str]:
    for prompt in prompts:
        if not _gold_values(prompt):
            raise missing_column(reward, " or ".join(_GOLD_COLUMNS), prompt, "Put the right answer in one.")
    unread = [prompt for prompt in prompts if _gold(prompt) is None]
    if not unread:
        return []
    return [
        f"{reward} can't parse the gold answer in {len(unread)} of {len(prompts)} rows and won't score them. "
        f"The first is {place(unread[0])}: {_gold_values(unread[0])[0]!r:.60}. Put such answers in \\boxed{{}}."
    ]


def _gold(prompt: Prompt) -> str | None:
    return next(filter(None, map(gold_answer, _gold_values(prompt))), None)


def _gold_values(prompt: Prompt) -> list[Any]:
    found = [value for gold in _GOLD_COLUMNS for name, value in prompt.columns.items() if name.strip().lower() == gold]
    verls = prompt.columns.get("reward_model")
    return found or ([verls["ground_truth"]] if isinstance(verls, dict) and "ground_truth" in verls else [])
