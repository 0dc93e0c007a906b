"""Groups that are sampled one update before they are trained on, and their form in a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from itertools import batched
from typing import Any

from hybrid_grpo.batches.batch import Batch
from hybrid_grpo.runtime.errors import AgreedError
from hybrid_grpo.runtime.records import Group, Prompt, Sample, ScoredGroup


class Ahead:
    def __init__(self, finish: Callable[[], list[ScoredGroup]]) -> None:
        self._finish = finish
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
        return Batch(tuple(samples), {}).to_json()

    @classmethod
    def from_json(cls, values: Mapping[str, Any], prompts: Sequence[tuple[int, Prompt]], size: int) -> "Ahead | None":
        """None unless it holds `size` completions of each of `prompts`: a resume may change the data or the batch."""
        samples = Batch.from_json(values).samples
        wanted = [(group, prompt.ids) for group, prompt in prompts for _ in range(size)]
        if [(sample.group, sample.prompt_ids) for sample in samples] != wanted:
            return None
        groups = [
            ScoredGroup(Group(*named, tuple(each.completion for each in own)), tuple(each.score for each in own))
            for named, own in zip(prompts, batched(samples, size), strict=True)
        ]
        ahead = cls(lambda: groups)
        ahead.settle()
        return ahead
