"""Which prompts each step trains on."""

import random
from collections.abc import Sequence
from functools import lru_cache

from hybrid_grpo.runtime.records import Prompt
from hybrid_grpo.runtime.seeds import derive_seed


class PromptOrder:
    """An endless stream of shuffled epochs, cut into steps. It has no state, so a resume needs only the step."""

    def __init__(self, prompts: Sequence[Prompt], prompts_per_step: int, seed: int) -> None:
        self._prompts = prompts
        self._prompts_per_step = prompts_per_step
        self._seed = seed

    def for_step(self, step: int) -> list[tuple[int, Prompt]]:
        """The prompts of a step (from 1), each after its group id: its position in the stream."""
        if step < 1:
            raise ValueError(f"Steps count from 1, not {step}.")
        end = step * self._prompts_per_step
        return [(position, self._at(position)) for position in range(end - self._prompts_per_step, end)]

    def _at(self, position: int) -> Prompt:
        epoch, index = divmod(position, len(self._prompts))
        return self._prompts[_permutation(len(self._prompts), self._seed, epoch)[index]]


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> list[int]:
    # Python keeps random() the same between versions, but not shuffle(), and a resume may follow an upgrade.
    generator = random.Random(derive_seed(seed, "prompt order", epoch))
    return sorted(range(size), key=lambda _: generator.random())
