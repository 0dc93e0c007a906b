"""Which arguments a user's function takes."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hybrid_grpo.rewards.reward import missing_column
from hybrid_grpo.runtime.errors import did_you_mean
from hybrid_grpo.runtime.records import Prompt


@dataclass(frozen=True)
class Signature:
    named: tuple[str, ...]
    required: tuple[str, ...]
    takes_all: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            tuple(p.name for p in named),
            tuple(p.name for p in named if p.default is p.empty),
            any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    def taken(self, offered: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(offered) if self.takes_all or name in self.named]

    def check(self, reward: str, prompts: Sequence[Prompt], arguments: Collection[str]) -> None:
        """A required parameter is one of `arguments`, or a column of every row."""
        columns = [name for name in self.required if name not in arguments]
        for prompt in prompts:
            for name in columns:
                if name not in prompt.columns:
                    fix = (
                        "Add the column, or rename the parameter or give it a default. Besides columns, a function "
                        f"can take {', '.join(arguments)}.{did_you_mean(name, [*prompt.columns, *arguments])}"
                    )
                    raise missing_column(reward, name, prompt, fix)


def call_by_name(function: Callable[..., Any], /, **values: Any) -> Any:
    """Even if some parameters are positional only."""
    parameters = inspect.signature(function).parameters.values()
    positional = [values.pop(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_ONLY]
    return function(*positional, **values)
