"""Groups that are sampled one update before they are trained on, and their form in a checkpoint."""

import hashlib
import json
from collections.abc import Callable, Sequence

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.runtime.errors import AgreedError
from hybrid_grpo.runtime.records import Prompt, ScoredGroup


def order_for(prompts: Sequence[tuple[int, Prompt]], settings: Settings) -> str:
    """A digest of what is asked for. The groups themselves can't tell, since a scheduler may edit their prompts."""
    rows = [(group, prompt.ids) for group, prompt in prompts]
    flags = settings.sampling.flat() | settings.episodes.flat() | settings.rewards.flat() | {"reward_workers": None}
    asked = rows, flags, settings.batch.num_generations, settings.sampler.router_replay
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()


class Ahead:
    def __init__(self, finish: Callable[[], list[ScoredGroup]], order: str) -> None:
        self._finish, self.order = finish, order
        self._outcome: list[ScoredGroup] | AgreedError | None = None

    def settle(self) -> None:
        """A failure is kept for the step that needs the groups, so that a save before that step goes through."""
        if self._outcome is None:
            try:
                self._outcome = self._finish()
            except AgreedError as error:
                self._outcome = error

    def groups(self) -> list[ScoredGroup]:
        self.settle()
        if isinstance(self._outcome, AgreedError):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome

    def to_save(self) -> list[ScoredGroup]:
        """None after a failure: a resumed run then samples these prompts with the weights that it has."""
        assert self._outcome is not None, "settle() comes first"
        return [] if isinstance(self._outcome, AgreedError) else self._outcome
