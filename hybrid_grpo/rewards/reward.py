"""What the scorer needs from a reward of any kind."""

from collections.abc import Sequence
from typing import Any, Protocol

from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Completion, Prompt

type Batch = Sequence[tuple[Prompt, Completion]]


class Reward(Protocol):
    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        """Raises UserError for prompts that can't be scored, and returns notices. Runs before training."""

    def __call__(self, batch: Batch) -> Any:
        """One value per completion, or an awaitable of them. The scorer checks the result."""


def place(prompt: Prompt) -> str:
    return prompt.where or f"{prompt.dataset}, row {prompt.row + 1}"


def missing_column(reward: str, needed: str, prompt: Prompt, fix: str) -> UserError:
    return UserError(
        f"{place(prompt)}: the reward {reward} needs the column {needed}. "
        f"Columns found: {', '.join(prompt.columns)}. {fix}"
    )
