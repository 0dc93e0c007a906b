"""Groups that are sampled one update before they are trained on, and their form in a checkpoint."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any

from hybrid_grpo.batches.batch import Batch
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.runtime.errors import AgreedError
from hybrid_grpo.runtime.records import Group, Prompt, Sample, ScoredGroup


def order_for(prompts: Sequence[tuple[int, Prompt]], settings: Settings) -> str:
    """A digest of what is asked for. The groups themselves can't tell, since a scheduler may edit their prompts."""
    rows = [(group, prompt.ids) for group, prompt in prompts]
    flags = settings.sampling.flat() | settings.episodes.flat() | settings.rewards.flat() | {"reward_workers": None}
    asked = rows, flags, settings.batch.num_generations, settings.sampler.router_replay
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()


class Ahead:
    def __init__(self, finish: Callable[[], list[ScoredGroup]], order: str) -> None:
        self._finish, self._order = finish, order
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

    def to_json(self) -> dict[str, Any] | None:
        """None after a failure: a resumed run then samples these prompts with the weights that it has."""
        assert self._outcome is not None, "settle() comes first"
        if isinstance(self._outcome, AgreedError):
            return None
        samples = (
            Sample(scored.group.id, scored.group.prompt, completion, score, advantage=0.0)
            for scored in self._outcome
            for completion, score in zip(scored.group.completions, scored.scores, strict=True)
        )
        return Batch(tuple(samples), {}).to_json() | {"order": self._order}

    @classmethod
    def from_json(cls, values: Mapping[str, Any], order: str) -> "Ahead | None":
        """None if it was sampled for another order: a resume may change the data, the batch and other flags."""
        if values["order"] != order:
            return None
        groups = []
        for (group, prompt), members in groupby(Batch.from_json(values).samples, attrgetter("group", "prompt")):
            completions, scores = zip(*((each.completion, each.score) for each in members), strict=True)
            groups.append(ScoredGroup(Group(group, prompt, completions), scores))
        ahead = cls(lambda: groups, order)
        ahead.settle()
        return ahead
