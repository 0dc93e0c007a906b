"""A user's function as a reward: called once per batch, with ms-swift's and TRL's keyword arguments."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any

from hybrid_grpo.rewards.reward import Batch, missing_column
from hybrid_grpo.runtime.errors import did_you_mean
from hybrid_grpo.runtime.records import Completion, Prompt


def _prompt(prompt: Prompt) -> Any:
    own = prompt.columns.get("prompt")
    return own if isinstance(own, str) else deepcopy(list(prompt.messages))


# One entry of each list that a function can ask for. These hide columns of the same name.
ARGUMENTS: dict[str, Callable[[Prompt, Completion], Any]] = {
    "completions": lambda _, completion: completion.text,
    "prompts": lambda prompt, _: _prompt(prompt),
    "messages": lambda prompt, completion: [
        *deepcopy(prompt.messages),
        {"role": "assistant", "content": completion.text},
    ],
    "completion_ids": lambda _, completion: list(completion.ids),
    "response_token_ids": lambda _, completion: list(completion.ids),
    "finish_reason": lambda _, completion: completion.finish_reason,
    "is_truncated": lambda _, completion: completion.finish_reason == "length",
    "dataset": lambda prompt, _: prompt.columns.get("dataset", prompt.dataset),
}


class FunctionReward:
    def __init__(self, name: str, function: Callable[..., Any], columns: Iterable[str]) -> None:
        self._name = name
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._columns = frozenset(columns)

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        required = [name for name, p in self._named.items() if p.default is p.empty and name not in ARGUMENTS]
        for prompt in prompts:
            for name in required:
                if name not in prompt.columns:
                    fix = (
                        "Add the column, or rename the parameter or give it a default. Besides columns, a function "
                        f"can take {', '.join(ARGUMENTS)}.{did_you_mean(name, [*prompt.columns, *ARGUMENTS])}"
                    )
                    raise missing_column(self._name, name, prompt, fix)
        return []

    def __call__(self, batch: Batch) -> Any:
        offered = self._columns.union(ARGUMENTS, *(prompt.columns for prompt, _ in batch))
        values = {name: _values(name, batch) for name in sorted(offered) if self._takes_all or name in self._named}
        positional = [values.pop(name, p.default) for name, p in self._named.items() if p.kind is p.POSITIONAL_ONLY]
        return self._function(*positional, **values)


def _values(name: str, batch: Batch) -> list[Any]:
    """Copies, so that a function which edits its arguments changes nothing for the next one or the next epoch."""
    if name in ARGUMENTS:
        return [ARGUMENTS[name](prompt, completion) for prompt, completion in batch]
    return [deepcopy(prompt.columns.get(name)) for prompt, _ in batch]
