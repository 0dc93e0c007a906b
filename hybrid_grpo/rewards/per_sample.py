"""A plugin's function of one completion, in the form of verl's compute_score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hybrid_grpo.config.rewards import split_file
from hybrid_grpo.plugins.loader import Plugins
from hybrid_grpo.records import Completion, Prompt
from hybrid_grpo.rewards.base import missing_column
from hybrid_grpo.rewards.function import Signature, call_by_name

MARK = "solution_str"  # the parameter that distinguishes this form from a batch function


def _ground_truths(prompt: Prompt) -> list[Any]:
    nested = prompt.columns.get("reward_model")
    places = [(nested if isinstance(nested, Mapping) else {}, "ground_truth")]
    places += [(prompt.columns, name) for name in ("ground_truth", "solution", "answer")]
    return [columns[name] for columns, name in places if name in columns]


def ground_truth(prompt: Prompt) -> Any:
    """Return the first of the row's gold columns that has a value, or None."""
    return next((truth for truth in _ground_truths(prompt) if truth is not None), None)


# These override columns of the same name.
_ARGUMENTS: dict[str, Callable[[Prompt, Completion], Any]] = {
    "data_source": lambda prompt, _: prompt.columns.get("data_source") or prompt.dataset,
    MARK: lambda _, completion: completion.text,
    "ground_truth": lambda prompt, _: ground_truth(prompt),
    "extra_info": lambda prompt, _: prompt.columns.get("extra_info") or {},
}


@dataclass(frozen=True)
class PluginReward:
    """A per-sample function from a plugin, in the form that the reward workers run."""

    name: str
    files: tuple[str, ...]
    signature: Signature
    is_async: bool

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        self.signature.check(self.name, prompts, _ARGUMENTS)
        if "ground_truth" not in self.signature.required:
            return []
        # Not an error: verl fixes the signature, so a function that reads only the text has the parameter too.
        lacking = [prompt for prompt in prompts if not _ground_truths(prompt)]
        fix = f"It gets None as the ground truth of {len(lacking)} of {len(prompts)} rows."
        needed = "reward_model.ground_truth, ground_truth, solution or answer"
        return [str(missing_column(self.name, needed, lacking[0], fix))] if lacking else []

    def arguments(self, prompt: Prompt, completion: Completion) -> dict[str, Any]:
        offered = {**prompt.columns, **{name: entry(prompt, completion) for name, entry in _ARGUMENTS.items()}}
        return {name: offered[name] for name in self.signature.taken(offered)}

    def load(self) -> Callable[..., Any]:
        name = f"{self.files[0]}:{parts[1]}" if (parts := split_file(self.name)) else self.name  # in any folder
        return partial(call_by_name, Plugins.of(self.files).find(name))
