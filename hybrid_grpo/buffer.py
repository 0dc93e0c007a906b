"""Holds all state between rollout and training: the position in the data, and the batches still to train on."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol

from hybrid_grpo.algorithm.advantages import reward_std
from hybrid_grpo.algorithm.schedule import chord_mu
from hybrid_grpo.batches import Measurer, into_batches, reward_metrics
from hybrid_grpo.checkpoint.format import BufferState
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.data.dataset import ShuffledOrder
from hybrid_grpo.errors import CollectiveError
from hybrid_grpo.records import Batch, Metrics, Prompt, Sample, ScoredGroup, SFTExample


def request_fingerprint(prompts: Sequence[tuple[int, Prompt]], settings: Settings) -> str:
    """A digest of what is asked for. The groups themselves can't tell, since a scheduler may edit their prompts."""
    rows = [(group, prompt.ids) for group, prompt in prompts]
    flags = settings.sampling.flat() | settings.episodes.flat() | settings.rewards.flat() | {"reward_workers": None}
    asked = rows, flags, settings.batch.num_generations, settings.sampler.router_replay
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()


class PrefetchedRollout:
    def __init__(self, finish: Callable[[], list[ScoredGroup]], order: str) -> None:
        self._finish, self.order = finish, order
        self._outcome: list[ScoredGroup] | CollectiveError | None = None

    def settle(self) -> None:
        """A failure is kept for the step that needs the groups, so that a save before that step goes through."""
        if self._outcome is None:
            try:
                self._outcome = self._finish()
            except CollectiveError as error:
                self._outcome = error

    def groups(self) -> list[ScoredGroup]:
        self.settle()
        if isinstance(self._outcome, CollectiveError):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome

    def to_save(self) -> list[ScoredGroup]:
        """None after a failure: a resumed run then samples these prompts with the weights that it has."""
        assert self._outcome is not None, "settle() comes first"
        return [] if isinstance(self._outcome, CollectiveError) else self._outcome


class RollOut(Protocol):
    def __call__(self, prompts: Sequence[tuple[int, Prompt]], ahead: bool = False) -> Callable[[], list[ScoredGroup]]:
        """Begins on (group id, prompt) pairs. The result, called once, gives every rank all the groups, in order."""


class RolloutBuffer:
    """Every rank makes the same calls and holds the same state, which knows nothing of the layout."""

    def __init__(
        self,
        settings: Settings,
        prompts: Sequence[Prompt],
        sft_examples: Sequence[SFTExample],
        roll_out: RollOut,
        policy: Measurer,
        timed: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._settings, self._roll_out, self._policy, self._timed = settings, roll_out, policy, timed
        self._prompts = ShuffledOrder(prompts, settings.batch.seed, "prompt order")
        # Resampling has a stream of its own, so that an epoch still samples every row.
        self._spares = ShuffledOrder(prompts, settings.batch.seed, "resampling order")
        self._sft_examples = ShuffledOrder(sft_examples, settings.batch.seed, "demonstration order")
        self._prompts_taken = self._spares_taken = self._sft_examples_taken = 0
        self._pending: list[Batch] = []  # those with steps to come, in the order of their next steps
        self._ahead: PrefetchedRollout | None = None  # the next generation's first round, with --async_generate

    def for_step(self, step: int) -> Batch:
        """Samples a new generation when the last is used up. If that raises, the state can still be saved."""
        if not self._pending:
            self._generate(step)
        batch = self._pending[0]
        assert step in batch.steps, f"step {step} is out of turn"
        is_last = len(self._pending) == 1 and step == batch.steps[-1]
        # Also on the run's last step, so that a run which is made longer goes on as an unbroken one would.
        if self._settings.batch.async_generate and is_last and self._ahead is None:
            prompts = self._next_prompts()
            self._ahead = PrefetchedRollout(
                self._roll_out(prompts, ahead=True), request_fingerprint(prompts, self._settings)
            )
        if not self._sft_examples.rows:
            return batch
        return replace(batch, metrics=batch.metrics | {"chord/mu": chord_mu(self._settings.loss, step - 1)})

    def sft_examples(self, step: int) -> list[SFTExample]:
        """CHORD's rows for the next step."""
        count = self._settings.batch.chord_sft_global_batch_size
        if not (self._sft_examples.rows and count and chord_mu(self._settings.loss, step - 1)):
            return []
        return self._sft_examples.take(self._sft_examples_taken, count)

    def trained(self, step: int, samples: Sequence[Sample]) -> None:
        """Ends a step. `samples` are its own, with what the update has added to them."""
        self._sft_examples_taken += len(self.sft_examples(step))
        batch = self._pending.pop(0)
        if step < batch.steps[-1]:
            self._pending.append(replace(batch, samples=tuple(samples)))

    def settle(self) -> None:
        """Waits for what is being sampled ahead, since the weights that sample it are in no checkpoint."""
        if self._ahead:
            self._ahead.settle()

    def state(self) -> dict[str, Any]:
        """JSON values, between two steps and after settle()."""
        taken = self._prompts_taken, self._spares_taken, self._sft_examples_taken
        ahead = (self._ahead.to_save(), self._ahead.order) if self._ahead else ([], "")
        return BufferState(*taken, self._pending, *ahead).to_json()

    def restore(self, values: Mapping[str, Any]) -> None:
        """A generation that was begun is finished as it was planned, whatever the data and the batch sizes are now."""
        state = BufferState.from_json(values)
        self._prompts_taken, self._spares_taken = state.prompts_taken, state.resampled_prompts_taken
        self._sft_examples_taken, self._pending = state.sft_examples_taken, list(state.batches)
        order = request_fingerprint(self._next_prompts(), self._settings)
        if self._settings.batch.async_generate and state.prefetched_fingerprint == order:
            self._ahead = PrefetchedRollout(lambda: list(state.prefetched), order)
            self._ahead.settle()

    def _next_prompts(self) -> list[tuple[int, Prompt]]:
        settings = self._settings.batch
        assert settings.generation_batch_size
        prompts = self._prompts.take(self._prompts_taken, settings.generation_batch_size // settings.num_generations)
        return list(enumerate(prompts, self._prompts_taken + self._spares_taken))

    def _generate(self, step: int) -> None:
        sampled = self._ahead.groups() if self._ahead else self._roll_out(self._next_prompts())()
        count = len(sampled)
        groups, metrics = sampled, {"epoch": (self._prompts_taken + count) / len(self._prompts.rows)}
        if self._settings.batch.dynamic_sample:
            sampled = self._resampled(sampled)
            groups = sorted(sorted(sampled, key=_is_flat)[:count], key=lambda group: group.group.id)
            metrics |= reward_metrics(sampled, self._settings) | _resampling_metrics(sampled, groups)
        with self._timed("train"):
            batches = into_batches(groups, step, self._policy, self._settings)
        self._pending = [replace(batch, metrics=batch.metrics | metrics) for batch in batches]
        self._ahead = None
        self._prompts_taken += count
        self._spares_taken += len(sampled) - count

    def _resampled(self, first: Sequence[ScoredGroup]) -> list[ScoredGroup]:
        """`first`, and further rounds of its size until as many groups are not flat, or the tries run out."""
        sampled, count = list(first), len(first)
        for done in range(self._settings.batch.max_resample_times):
            if sum(not _is_flat(group) for group in sampled) >= count:
                break
            spares = self._spares.take(self._spares_taken + done * count, count)
            sampled += self._roll_out(list(enumerate(spares, first[0].group.id + len(sampled))))()
        return sampled


def _is_flat(group: ScoredGroup) -> bool:
    return reward_std(score.total for score in group.scores) == 0


def _resampling_metrics(sampled: Sequence[ScoredGroup], kept: Sequence[ScoredGroup]) -> Metrics:
    return {
        "dynamic_sample/rounds": len(sampled) / len(kept),
        "dynamic_sample/frac_flat_kept": sum(map(_is_flat, kept)) / len(kept),
    }
