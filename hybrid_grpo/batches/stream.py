"""The batch of each step, and where in the data the run stands."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from hybrid_grpo.algorithm.advantages import reward_spread
from hybrid_grpo.algorithm.schedule import chord_mu
from hybrid_grpo.batches.batch import Batch
from hybrid_grpo.batches.generation import Measurer, into_batches, reward_metrics
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.data.order import Order
from hybrid_grpo.runtime.records import Demonstration, Metrics, Prompt, Sample, ScoredGroup

# Samples and scores (group id, prompt) pairs. Every rank gets all the groups, in the same order.
type RollOut = Callable[[Sequence[tuple[int, Prompt]]], list[ScoredGroup]]


class Batches:
    """Every rank makes the same calls and holds the same state, which knows nothing of the layout."""

    def __init__(
        self,
        settings: Settings,
        prompts: Sequence[Prompt],
        demonstrations: Sequence[Demonstration],
        roll_out: RollOut,
        policy: Measurer,
        timed: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._settings, self._roll_out, self._policy, self._timed = settings, roll_out, policy, timed
        self._prompts = Order(prompts, settings.batch.seed, "prompt order")
        # Resampling has a stream of its own, so that an epoch still samples every row.
        self._spares = Order(prompts, settings.batch.seed, "resampling order")
        self._demonstrations = Order(demonstrations, settings.batch.seed, "demonstration order")
        self._prompts_taken = self._spares_taken = self._demonstrations_taken = 0
        self._pending: list[Batch] = []  # those with steps to come, in the order of their next steps

    def for_step(self, step: int) -> Batch:
        """Samples a new generation when the last is used up. If that raises, the state stays as it was."""
        if not self._pending:
            self._generate(step)
        batch = self._pending[0]
        assert step in batch.steps, f"step {step} is out of turn"
        if not self._demonstrations.rows:
            return batch
        return replace(batch, metrics=batch.metrics | {"chord/mu": chord_mu(self._settings.loss, step - 1)})

    def demonstrations(self, step: int) -> list[Demonstration]:
        """CHORD's rows for the next step."""
        count = self._settings.batch.chord_sft_global_batch_size
        if not (self._demonstrations.rows and count and chord_mu(self._settings.loss, step - 1)):
            return []
        return self._demonstrations.take(self._demonstrations_taken, count)

    def trained(self, step: int, samples: Sequence[Sample]) -> None:
        """Ends a step. `samples` are its own, with what the update has added to them."""
        self._demonstrations_taken += len(self.demonstrations(step))
        batch = self._pending.pop(0)
        if step < batch.steps[-1]:
            self._pending.append(replace(batch, samples=tuple(samples)))

    def state(self) -> dict[str, Any]:
        """JSON values, between two steps."""
        return {
            "prompts_taken": self._prompts_taken,
            "spares_taken": self._spares_taken,
            "demonstrations_taken": self._demonstrations_taken,
            "pending": [batch.to_json() for batch in self._pending],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """A generation that was begun is finished as it was planned, whatever the data and the batch sizes are now."""
        self._prompts_taken, self._spares_taken = state["prompts_taken"], state["spares_taken"]
        self._demonstrations_taken = state["demonstrations_taken"]
        self._pending = [Batch.from_json(values) for values in state["pending"]]

    def _generate(self, step: int) -> None:
        settings = self._settings.batch
        assert settings.generation_batch_size
        count = settings.generation_batch_size // settings.num_generations
        first_id = self._prompts_taken + self._spares_taken
        sampled = self._roll_out(list(enumerate(self._prompts.take(self._prompts_taken, count), first_id)))
        groups, metrics = sampled, {"epoch": (self._prompts_taken + count) / len(self._prompts.rows)}
        if settings.dynamic_sample:
            sampled = self._resampled(sampled, first_id)
            groups = sorted(sorted(sampled, key=_is_flat)[:count], key=lambda group: group.group.id)
            metrics |= reward_metrics(sampled, self._settings) | _resampling_metrics(sampled, groups)
        with self._timed("train"):
            batches = into_batches(groups, step, self._policy, self._settings)
        self._pending = [replace(batch, metrics=batch.metrics | metrics) for batch in batches]
        self._prompts_taken += count
        self._spares_taken += len(sampled) - count

    def _resampled(self, first: Sequence[ScoredGroup], first_id: int) -> list[ScoredGroup]:
        """`first`, and further rounds of its size until as many groups are not flat, or the tries run out."""
        sampled, count = list(first), len(first)
        for done in range(self._settings.batch.max_resample_times):
            if sum(not _is_flat(group) for group in sampled) >= count:
                break
            spares = self._spares.take(self._spares_taken + done * count, count)
            sampled += self._roll_out(list(enumerate(spares, first_id + len(sampled))))
        return sampled


def _is_flat(group: ScoredGroup) -> bool:
    return reward_spread(score.total for score in group.scores) == 0


def _resampling_metrics(sampled: Sequence[ScoredGroup], kept: Sequence[ScoredGroup]) -> Metrics:
    return {
        "dynamic_sample/rounds": len(sampled) / len(kept),
        "dynamic_sample/frac_flat_kept": sum(map(_is_flat, kept)) / len(kept),
    }
