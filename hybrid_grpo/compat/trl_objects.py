"""The reward functions and reward models that a script passes to `GRPOTrainer` as objects."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from hybrid_grpo.errors import UserError
from hybrid_grpo.rewards.base import Classifier, RewardContext
from hybrid_grpo.rewards.builtin import BUILT_INS


@dataclass(frozen=True)
class ScriptRewards:
    """A script's reward functions and models, as flags and named objects."""

    flags: dict[str, Any]  # reward_funcs, reward_model, and reward_weights in their order
    context: RewardContext

    @classmethod
    def of(cls, rewards: Any, tokenizers: Any, flags: Mapping[str, Any]) -> "ScriptRewards":
        """Name and order the rewards. `flags` come from GRPOConfig, whose reward_model follows the script's rewards."""
        rewards = _as_list(rewards)
        tokenizers = _as_list(tokenizers) or [None] * len(rewards)
        if len(tokenizers) != len(rewards):
            raise UserError(
                f"reward_processing_classes has {len(tokenizers)} entries for {len(rewards)} reward_funcs. "
                "Give one for each, with None for a function."
            )
        entries = [
            _name_reward(*pair, bool(flags.get("external_plugins"))) for pair in zip(rewards, tokenizers, strict=True)
        ]
        entries += [(name, Classifier(name)) for name in _as_list(flags.get("reward_model"))]
        named: dict[str, Any] = {}
        for name, reward in entries:
            named[name if reward is None else _unique_name(name, named)] = reward
        weights = _as_list(flags.get("reward_weights")) or [1.0] * len(entries)
        if not len(weights) == len(entries) == len(named):
            raise UserError(
                f"There are {len(weights)} reward_weights for the rewards {', '.join(named)}. "
                "Name each reward once, and give one weight for each, in that order."
            )
        # The planner sizes the models that it can find by their names.
        models = [
            name for name, reward in named.items() if isinstance(reward, Classifier) and name == _model_name(reward)
        ]
        functions = [name for name in named if name not in models]
        by_name = dict(zip(named, weights, strict=True))
        ordered = [by_name[name] for name in functions + models]
        return cls(
            {"reward_funcs": functions, "reward_model": models, "reward_weights": ordered},
            RewardContext(given={name: each for name, each in named.items() if each is not None}, trl_shapes=True),
        )


def _name_reward(reward: Any, tokenizer: Any, has_plugins: bool) -> tuple[str, Any]:
    """Return a reward's name and its object. The object is None for a built-in or a plugin's reward."""
    if isinstance(reward, PreTrainedModel):
        if not type(reward).__name__.endswith("ForSequenceClassification"):
            raise UserError(
                f"reward_funcs has a {type(reward).__name__}, which has no head for scores. "
                "Give a ...ForSequenceClassification model, or call this one from a function."
            )
        # Only the ranks that score take it back to their GPU.
        return reward.name_or_path or type(reward).__name__, Classifier(reward.to("cpu"), tokenizer)
    if isinstance(reward, str | Path):
        name = str(reward)
        is_ours = name in BUILT_INS or ".py:" in name or (has_plugins and "/" not in name and not Path(name).is_dir())
        return name, None if is_ours else Classifier(name, tokenizer)
    if not callable(reward) or inspect.isclass(reward):
        raise UserError(f"reward_funcs has {reward!r:.60}. Give functions, callable objects, models or their names.")
    function = reward.func if isinstance(reward, partial) and not hasattr(reward, "__name__") else reward
    return getattr(function, "__name__", type(function).__name__), reward


def _model_name(classifier: Classifier) -> str:
    return classifier.model if isinstance(classifier.model, str) else classifier.model.name_or_path


def _unique_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, with a number added if it is taken. Lambdas, and closures of one function, share a name."""
    return next(new for index in count(1) if (new := name if index == 1 else f"{name}_{index}") not in taken)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
