"""The built-in rewards. Each is a function of one completion, and a line in BUILT_INS."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.errors import UserError
from hybrid_grpo.records import Completion, Prompt
from hybrid_grpo.rewards.accuracy import check_golds, is_right, load_parser

_FORMAT = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)
# A reasoning model's template opens the block itself, and closes it too when thinking is off.
_WRITTEN_BY_TEMPLATE = re.compile(r"<think>\s*(?:</think>\s*)?\Z")


def accuracy(prompt: Prompt, completion: Completion, settings: RewardSettings) -> float | None:
    """Return 1 if the final answer equals the gold answer, else 0. None if the gold answer can't be parsed."""
    return is_right(prompt, completion)


def tag_format(prompt: Prompt, completion: Completion, settings: RewardSettings) -> float:
    """Return 1 if the completion has the form <think>...</think><answer>...</answer>, else 0."""
    opening = _WRITTEN_BY_TEMPLATE.search(prompt.text)
    return bool(_FORMAT.fullmatch((opening[0] if opening else "") + completion.text))


def cosine(prompt: Prompt, completion: Completion, settings: RewardSettings) -> float | None:
    """Return a reward for correctness that follows a cosine curve over the completion's length."""
    assert settings.cosine_max_len
    right = is_right(prompt, completion)
    if right is None:
        return None
    short = settings.cosine_min_len_value_correct if right else settings.cosine_min_len_value_wrong
    long = settings.cosine_max_len_value_correct if right else settings.cosine_max_len_value_wrong
    progress = min(completion.length / settings.cosine_max_len, 1)
    return long + (short - long) * (1 + math.cos(math.pi * progress)) / 2


def repetition(prompt: Prompt, completion: Completion, settings: RewardSettings) -> float:
    """Return a penalty in proportion to the fraction of repeated word n-grams."""
    words, n = completion.text.lower().split(), settings.repetition_n_grams
    ngrams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
    repeats = len(ngrams) - len(set(ngrams))
    return settings.repetition_max_penalty * repeats / len(ngrams) if repeats else 0.0


def soft_overlong(prompt: Prompt, completion: Completion, settings: RewardSettings) -> float:
    """Return DAPO's length penalty, which falls linearly from 0 to -1 just before --soft_max_length."""
    assert settings.soft_max_length and settings.soft_cache_length
    spare = settings.soft_max_length - settings.soft_cache_length - completion.length
    return max(min(spare / settings.soft_cache_length, 0.0), -1.0)


@dataclass(frozen=True)
class BuiltIn:
    function: Callable[[Prompt, Completion, RewardSettings], float | None]
    flag_prefix: str | None = None
    reads_gold: bool = False
    counts_tokens: bool = False


BUILT_INS = {
    "accuracy": BuiltIn(accuracy, reads_gold=True),
    "format": BuiltIn(tag_format),
    "cosine": BuiltIn(cosine, "cosine_", reads_gold=True, counts_tokens=True),
    "repetition": BuiltIn(repetition, "repetition_"),
    "soft_overlong": BuiltIn(soft_overlong, "soft_", counts_tokens=True),
}


@dataclass(frozen=True)
class BuiltInReward:
    """A built-in reward, in the form that the reward workers run."""

    name: str
    settings: RewardSettings
    is_async = False

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        return check_golds(self.name, prompts) if BUILT_INS[self.name].reads_gold else []

    def arguments(self, prompt: Prompt, completion: Completion) -> dict[str, Any]:
        return {"prompt": prompt, "completion": completion}

    def load(self) -> Callable[..., Any]:
        if BUILT_INS[self.name].reads_gold:
            load_parser()
        return lambda prompt, completion: BUILT_INS[self.name].function(prompt, completion, self.settings)


def with_lengths(settings: RewardSettings, max_completion_length: int) -> RewardSettings:
    """Return the settings with the defaults of the length flags filled in."""
    lengths = settings.chosen(max_completion_length)
    if settings.soft_cache_length and settings.soft_cache_length >= lengths.get("soft_max_length", math.inf):
        flag = "soft_max_length" if settings.soft_max_length else "max_completion_length"
        raise UserError(
            f"--soft_cache_length {settings.soft_cache_length} leaves no length unpunished. Make it less than "
            f"{lengths['soft_max_length']}, or raise --{flag}."
        )
    return settings.model_copy(update=lengths)


def unused_flag_notices(settings: RewardSettings) -> list[str]:
    """Return a notice for each flag that belongs to a built-in reward which is not in use."""
    return [
        f"--{flag} is for the reward {name}, which --reward_funcs doesn't name."
        for name, built_in in BUILT_INS.items()
        for flag in settings.model_dump(exclude_defaults=True)
        if built_in.flag_prefix and flag.startswith(built_in.flag_prefix) and name not in settings.reward_funcs
    ]
