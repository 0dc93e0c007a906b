"""Holds all state between rollout and training: the position in the data, and the batches still to train on."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hybrid_grpo.algorithm.advantages import reward_std
from hybrid_grpo.algorithm.schedule import chord_mu
from hybrid_grpo.batches import reward_metrics
from hybrid_grpo.checkpoint.format import BufferState, OpenGroup
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.data.dataset import ShuffledOrder
from hybrid_grpo.distributed.holders import collect_on_main
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import CollectiveError, Stopped, notify
from hybrid_grpo.records import Batch, Prompt, Sample, ScoredGroup, SFTExample, groups_of, samples_of
from hybrid_grpo.rollout.carried import CarriedGroups

type NumberedPrompts = list[tuple[int, Prompt]]  # each prompt with the id that its group will have

# The flags that format 1 hashed. A newer flag counts only if it is set, so that older checkpoints keep their hash.
ALWAYS_HASHED = (
    *("max_completion_length", "temperature", "top_p", "top_k", "multi_turn_scheduler", "max_turns"),
    *("completion_length_limit_scope", "max_episode_length", "tool_timeout", "reward_funcs", "reward_model"),
    *("reward_weights", "external_plugins", "trust_remote_code", "reward_workers", "reward_timeout", "reward_retries"),
    *("reward_on_error", "reward_max_failure_rate", "cosine_min_len_value_correct"),
    *("cosine_max_len_value_correct", "cosine_min_len_value_wrong", "cosine_max_len_value_wrong"),
    *("cosine_max_len", "repetition_n_grams", "repetition_max_penalty", "soft_max_length", "soft_cache_length"),
)
CARRIED_DEPENDS_ON = (
    *("max_completion_length", "temperature", "top_p", "top_k", "stop_words", "router_replay", "num_generations"),
    *("global_batch_size", "generation_batch_size", "num_iterations", "partial_rollouts", "max_staleness"),
)


class RolloutBuffer:
    """Chooses each generation's prompts, and keeps its batches until their last step.

    A generation is all that is sampled at once: `--generation_batch_size` completions, for one step or for several.
    Every rank has the same state, except that a sample's tokens and texts are only on its holder. A saved state does
    not depend on the layout. The position in the data moves only in `add`, so a run whose rollout fails can be saved.

    With --partial_rollouts, a group is *open* from its start until it is trained on. Twice a generation's groups are
    open in each rollout. Their tokens are in `carried`, which differs between the ranks.
    """

    def __init__(
        self, settings: ResolvedSettings, prompts: Sequence[Prompt], sft_examples: Sequence[SFTExample]
    ) -> None:
        self._settings, seed = settings, settings.batch.seed
        self._groups_per_generation = settings.batch.generation_batch_size // settings.batch.num_generations
        # These three strings are part of the seeds. Changing one would change the order of a resumed run's data.
        self._prompts = ShuffledOrder(prompts, seed, "prompt order")
        self._resampled_prompts = ShuffledOrder(prompts, seed, "resampling order")  # so an epoch still sees every row
        self._sft_examples = ShuffledOrder(sft_examples, seed, "demonstration order")
        self._prompts_taken = self._resampled_prompts_taken = self._sft_examples_taken = 0
        self._batches: list[Batch] = []  # in the order of their next steps
        self._prefetched: PrefetchedRollout | None = None
        self._open: Mapping[int, OpenGroup] = {}  # by id, as the last generation left them
        self._opened: dict[int, OpenGroup] = {}  # by id, for the generation under way
        self.carried = CarriedGroups()
        self._prepared: BufferState | None = None  # on the main rank, from `prepare_state` until `state`

    def is_empty(self) -> bool:
        return not self._batches

    def next_prompts(self, sampled: Sequence[ScoredGroup] = (), step: int = 1) -> NumberedPrompts:
        """Return the prompts to sample next, given this generation's groups so far. Empty once there are enough.

        With --dynamic_sample, rounds are added until enough groups have rewards that differ, or the tries run out.
        `step` is the first one that will train on this generation.
        """
        count, settings = self._groups_per_generation, self._settings.batch
        resampled = len(sampled) - count
        useful = sum(not _has_zero_variance(group) for group in sampled)
        if sampled and (
            not settings.dynamic_sample or useful >= count or resampled >= settings.max_resample_times * count
        ):
            return []
        if settings.partial_rollouts:
            # The run's last generation starts no group that it would not train on.
            steps = settings.generation_batch_size // settings.global_batch_size * settings.num_iterations
            is_last = not sampled and step + steps > settings.max_steps
            return self._open_prompts(count if is_last else 2 * count - useful, sampled)
        if self._open:  # from a checkpoint with --partial_rollouts
            return self._open_prompts(count, sampled)
        first_id = self._prompts_taken + self._resampled_prompts_taken + len(sampled)
        if not sampled:
            return list(enumerate(self._prompts.take(self._prompts_taken, count), first_id))
        return list(enumerate(self._resampled_prompts.take(self._resampled_prompts_taken + resampled, count), first_id))

    def groups_to_train_on(self, sampled: Sequence[ScoredGroup]) -> list[ScoredGroup]:
        """Return the groups to train on, in the order of their ids. Zero-variance groups are the first to go."""
        kept = sorted(sampled, key=_has_zero_variance)[: self._groups_per_generation]
        return sorted(kept, key=lambda scored: scored.group.id)

    def add(self, batches: Sequence[Batch], sampled: Sequence[ScoredGroup]) -> None:
        """Store a generation's batches, and move past the prompts of all the groups that were `sampled` for it."""
        count = self._groups_per_generation
        if self._open or self._opened:
            self._close_groups(sampled)
        else:
            self._prompts_taken += count
            self._resampled_prompts_taken += len(sampled) - count
        still_open = sum(not place.is_resampled for place in self._open.values())
        metrics = {"epoch": (self._prompts_taken - still_open) / len(self._prompts.rows)}
        if self._settings.batch.dynamic_sample:
            metrics |= reward_metrics(sampled, self._settings)  # before filtering
            metrics["dynamic_sample/rounds"] = len(sampled) / count
            metrics["dynamic_sample/frac_flat_kept"] = (
                sum(map(_has_zero_variance, self.groups_to_train_on(sampled))) / count
            )
        self._batches = [replace(batch, metrics=batch.metrics | metrics) for batch in batches]
        self._prefetched = None

    def next_batch(self, step: int) -> Batch:
        """Return the step's batch. It stays in the buffer until `finish_step`."""
        batch = self._batches[0]
        assert step in batch.steps, f"step {step} is out of turn"
        if not self._sft_examples.rows:
            return batch
        return replace(batch, metrics=batch.metrics | {"chord/mu": chord_mu(self._settings.loss, step - 1)})

    def sft_examples(self, step: int) -> list[SFTExample]:
        """Return the examples for CHORD's supervised loss in this step."""
        count = self._settings.batch.chord_sft_global_batch_size
        if not (self._sft_examples.rows and count and chord_mu(self._settings.loss, step - 1)):
            return []
        return self._sft_examples.take(self._sft_examples_taken, count)

    def finish_step(self, step: int, samples: Sequence[Sample]) -> None:
        """Drop the step's batch, or queue it for its next step with the log-probabilities that `samples` now have."""
        self._sft_examples_taken += len(self.sft_examples(step))
        batch = self._batches.pop(0)
        if step < batch.steps[-1]:
            self._batches.append(replace(batch, samples=tuple(samples)))

    def prompts_to_prefetch(self, step: int) -> NumberedPrompts:
        """With --async_generate, return the next generation's prompts in the last step of the current one.

        The run's last step prefetches too, so that a run which is extended continues as an unbroken one would.
        """
        is_last = len(self._batches) == 1 and step == self._batches[0].steps[-1]
        if self._settings.batch.async_generate and is_last and self._prefetched is None:
            return self.next_prompts()
        return []

    def prefetch(self, prompts: NumberedPrompts, collect: Callable[[], list[ScoredGroup]]) -> None:
        """Remember a rollout that is under way. `collect` waits for it and scores it."""
        self._prefetched = PrefetchedRollout(collect, request_fingerprint(prompts, self._settings))

    def prefetched_groups(self) -> list[ScoredGroup]:
        """Wait for the prefetched rollout, if there is one, and return its groups."""
        if self._prefetched is None:
            return []
        result = self._prefetched.wait()
        if isinstance(result, Exception):
            raise result
        return list(result)

    def wait_for_prefetch(self) -> None:
        """Finish a prefetched rollout. No checkpoint holds the weights that it samples from."""
        if self._prefetched:
            self._prefetched.wait()

    def prepare_state(self, world: World) -> None:
        """Bring to the main rank what `state` needs. All ranks call this together."""
        self.wait_for_prefetch()
        state = self._own_state()
        batches = [replace(batch, samples=tuple(collect_on_main(world, batch.samples))) for batch in state.batches]
        prefetched = groups_of(collect_on_main(world, samples_of(state.prefetched)))
        parts = world.gather_on_main(state.carried)
        carried = {group: completions for part in parts for group, completions in part.items()}
        if world.is_main:
            self._prepared = replace(state, batches=batches, prefetched=prefetched, carried=carried)

    def state(self) -> dict[str, Any]:
        """Return the state as JSON values, between two steps. With several ranks, `prepare_state` comes first."""
        state, self._prepared = self._prepared or self._own_state(), None
        return state.to_json()

    def restore(self, values: Mapping[str, Any]) -> None:
        """Load a saved state. Its batches are trained on as planned, even if the data or the batch size has changed.

        Its prefetched and open groups are sampled again if the prompts or the sampling settings have changed.
        """
        state = BufferState.from_json(values)
        self._prompts_taken, self._resampled_prompts_taken = state.prompts_taken, state.resampled_prompts_taken
        self._sft_examples_taken, self._batches = state.sft_examples_taken, list(state.batches)
        self._open = state.open_groups
        if state.carried and state.carried_fingerprint != self._carried_fingerprint():
            notify(
                f"The checkpoint's {len(state.carried)} open groups from --partial_rollouts are sampled again from "
                "their prompts, because the data, the batch or the sampling settings have changed."
            )
        else:
            self.carried.restore(state.carried)
        if self._settings.batch.async_generate and state.prefetched:
            prompts = self.next_prompts()
            if state.prefetched_fingerprint == request_fingerprint(prompts, self._settings):
                self.prefetch(prompts, lambda: list(state.prefetched))
                self.wait_for_prefetch()

    def _own_state(self) -> BufferState:
        """Return the state, with only this rank's tokens. A failed or abandoned prefetch is sampled again."""
        state = BufferState(self._prompts_taken, self._resampled_prompts_taken, self._sft_examples_taken, self._batches)
        if prefetched := self._prefetched:
            assert prefetched.result is not None, "prepare_state() comes first"
            if not isinstance(prefetched.result, Exception):
                state = replace(state, prefetched=prefetched.result, prefetched_fingerprint=prefetched.fingerprint)
        if self._open:
            state = replace(state, open_groups=self._open, carried_fingerprint=self._carried_fingerprint())
            state = replace(state, carried=self.carried.committed)
        return state

    def _open_prompts(self, count: int, sampled: Sequence[ScoredGroup]) -> NumberedPrompts:
        """Return the `count` oldest open groups that are not among the `sampled`. Opens new ones if there are fewer."""
        is_resampled, scored = bool(sampled), {each.group.id for each in sampled}
        position = self._resampled_prompts_taken if is_resampled else self._prompts_taken
        position += sum(place.is_resampled == is_resampled for place in self._opened.values())
        first_id = self._prompts_taken + self._resampled_prompts_taken + len(self._opened)
        for index in range(count - (len(self._open) + len(self._opened) - len(scored))):
            self._opened[first_id + index] = OpenGroup(is_resampled, position + index)
        waiting = [(group, place) for group, place in {**self._open, **self._opened}.items() if group not in scored]
        return [(group, self._prompt_at(place)) for group, place in waiting[:count]]

    def _prompt_at(self, place: OpenGroup) -> Prompt:
        return (self._resampled_prompts if place.is_resampled else self._prompts).take(place.position, 1)[0]

    def _close_groups(self, sampled: Sequence[ScoredGroup]) -> None:
        """Move past the prompts of the groups that this generation opened, and close those that it has used.

        A useful group for which --dynamic_sample had no room stays open, so that no length of answer is favoured.
        """
        resampled = sum(place.is_resampled for place in self._opened.values())
        self._prompts_taken += len(self._opened) - resampled
        self._resampled_prompts_taken += resampled
        used = sampled
        if self._settings.batch.partial_rollouts:
            used = [*self.groups_to_train_on(sampled), *filter(_has_zero_variance, sampled)]
        closed = {each.group.id for each in used}
        self._open = {group: place for group, place in {**self._open, **self._opened}.items() if group not in closed}
        self._opened = {}
        self.carried.commit(self._open)

    def _carried_fingerprint(self) -> str:
        """Hash the open groups' prompts, and the settings that their tokens and their staleness depend on."""
        settings, rows = self._settings, [self._prompt_at(place).ids for place in self._open.values()]
        flags = settings.flat()
        values = {name: flags[name] for name in CARRIED_DEPENDS_ON}
        return hashlib.sha256(json.dumps([rows, values], sort_keys=True).encode()).hexdigest()


class PrefetchedRollout:
    """The first round of the next generation, sampled one update before it is trained on."""

    def __init__(self, collect: Callable[[], list[ScoredGroup]], fingerprint: str) -> None:
        self._collect, self.fingerprint = collect, fingerprint
        self.result: list[ScoredGroup] | CollectiveError | Stopped | None = None

    def wait(self) -> list[ScoredGroup] | CollectiveError | Stopped:
        """Return the groups, or the error. It is not raised here, so that a checkpoint can still be saved first."""
        if self.result is None:
            try:
                self.result = self._collect()
            except (CollectiveError, Stopped) as error:
                self.result = error
        return self.result


def request_fingerprint(prompts: NumberedPrompts, settings: ResolvedSettings) -> str:
    """Hash a rollout's prompts and settings. Its groups can't show them, because a scheduler may edit a prompt.

    Checkpoints hold this hash. If it changes, a resumed run samples its prefetched groups again.
    """
    rows = [(group, prompt.ids) for group, prompt in prompts]
    groups = settings.sampling, settings.episodes, settings.rewards
    hashed = {*ALWAYS_HASHED, *(name for group in groups for name in group.non_default_flags())}
    flags = {name: value for name, value in settings.flat().items() if name in hashed} | {"reward_workers": None}
    request = rows, flags, settings.batch.num_generations, settings.sampler.router_replay
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


def _has_zero_variance(group: ScoredGroup) -> bool:
    return reward_std(score.total for score in group.scores) == 0
