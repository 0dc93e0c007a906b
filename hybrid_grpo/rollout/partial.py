"""The generation loop of --partial_rollouts: samples until enough groups have finished, and pauses the others.

The replicas tell each other which groups have finished after a fixed number of engine steps, and not by the clock. So
all ranks choose the same groups, and a colocated run on one layout chooses the same groups each time.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

from hybrid_grpo.distributed import progress, stop
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError
from hybrid_grpo.records import Group, Prompt, derive_seed
from hybrid_grpo.rollout.base import Request, Response, Sampler
from hybrid_grpo.rollout.carried import CarriedGroups, PartialCompletion
from hybrid_grpo.rollout.driver import SamplingContext
from hybrid_grpo.rollout.stats import RolloutStats

# The replicas exchange news this often in a completion of full length, and at least every MAX_CHECK_STEPS steps.
CHECKS_PER_COMPLETION, MAX_CHECK_STEPS = 64, 16


@dataclass(frozen=True)
class PartialRolloutLimits:
    groups: int  # that one rollout returns
    group_size: int
    # A group is waited for if a token of it is more than this many optimizer steps old. Otherwise it can still be
    # trained on in the next generation, within --max_staleness.
    max_carried_age: int


@dataclass(frozen=True)
class _GroupStatus:
    """What the other ranks know of a carried group."""

    unfinished: int
    oldest_version: int | None  # None if it has no token yet

    @classmethod
    def of(cls, completions: Sequence[PartialCompletion]) -> "_GroupStatus":
        versions = (each.policy_versions[0][1] for each in completions if each.policy_versions)
        return cls(sum(each.finish_reason is None for each in completions), min(versions, default=None))


@dataclass
class PartialRollout:
    """One rollout over the open groups. All ranks build one with the same prompts, and call `run` together."""

    sampler: Sampler
    world: World
    prompts: Mapping[int, Prompt]  # by group id, oldest first
    carried: CarriedGroups
    limits: PartialRolloutLimits
    context: SamplingContext
    on_group: Callable[[Group], None]
    stats: RolloutStats

    def __post_init__(self) -> None:
        self._in_flight = 0
        self._newly_finished: list[int] = []  # this leader's groups, since the last check
        self._groups: list[Group] = []  # this leader's part of the result
        self._error: UserError | None = None

    @stop.abandonable()
    def run(self) -> list[Group]:
        """Sample until `limits.groups` groups are chosen, and return this rank's. The rest keep their tokens.

        The groups that can't be carried again are always chosen, and then those that finish first. A UserError ends
        the rollout on all ranks, and is raised where it occurred. On a stop request, all ranks raise Interrupted.
        """
        start = time.perf_counter()
        if self.context.options.stop_words:
            self.sampler.use_tokenizer(self.context.tokenizer)
        awaited = self._divide_groups()
        room, submitted = self.limits.groups - len(awaited), False
        assert room >= 0, "no more groups are carried than one generation trains on"
        while True:
            finished, stopping, failed = self._exchange_news()
            if stopping or failed:
                self.sampler.abort()
                break
            others = [group for group in finished if group not in awaited][:room]
            with self._recording_errors():
                self._choose([*awaited.intersection(finished), *others])
            awaited, room = awaited.difference(finished), room - len(others)
            with self._recording_errors():
                if not awaited and not room:
                    self._add_responses(self.sampler.pause() if self._in_flight else [], in_flight=0)
                elif not submitted:
                    self._submit()
                else:
                    self._step_until_next_check()
            if not awaited and not room:
                break
            submitted = True
        if self._error:
            raise self._error
        if stopping:
            raise stop.Interrupted
        if self.sampler.replica.is_leader:
            self.stats.seconds = time.perf_counter() - start
        return sorted(self._groups, key=lambda group: group.id)

    def _divide_groups(self) -> set[int]:
        """Give each group to one replica, and return the ids of those that must finish in this rollout.

        A group stays where it is. A new or resumed one goes to the replica with the fewest unfinished completions.
        """
        replica, current, size = self.sampler.replica, self.carried.current, self.limits.group_size
        held = {group: _GroupStatus.of(completions) for group, completions in current.items()}
        by_replica = self.world.gather(held)[:: self.world.size // replica.count]
        statuses = dict.fromkeys(self.prompts, _GroupStatus(size, None)) | dict(chain(*map(dict.items, by_replica)))
        owners: dict[int, int] = {}
        loads = [0] * replica.count
        holders = {group: [index for index, held in enumerate(by_replica) if group in held] for group in statuses}
        for group in sorted(statuses, key=lambda group: len(holders[group]) != 1):
            owners[group] = min(holders[group] or range(replica.count), key=loads.__getitem__)
            loads[owners[group]] += statuses[group].unfinished
        mine = [group for group in sorted(owners) if owners[group] == replica.index and replica.is_leader]
        self.carried.current = {group: current.get(group, (PartialCompletion(),) * size) for group in mine}
        self._newly_finished = [group for group in mine if group in self.prompts and not statuses[group].unfinished]
        oldest_carried = self.context.policy_version - self.limits.max_carried_age
        versions = {group: statuses[group].oldest_version for group in self.prompts}
        return {group for group, version in versions.items() if version is not None and version < oldest_carried}

    def _exchange_news(self) -> tuple[list[int], bool, bool]:
        """Return the groups that have finished since the last call, and whether any rank stops or has failed."""
        start = time.perf_counter()
        news, self._newly_finished = (self._newly_finished, stop.is_due(), self._error is not None), []
        finished, stopping, failed = zip(*self.world.gather(news), strict=True)
        self.stats.waited += time.perf_counter() - start
        return sorted(chain(*finished)), any(stopping), any(failed)

    def _choose(self, group_ids: Sequence[int]) -> None:
        """Add this leader's groups among these to the result, and start their rewards."""
        for group in sorted(self.carried.current.keys() & group_ids):
            options, tokenizer = self.context.options, self.context.tokenizer
            completions = tuple(each.finished(options, tokenizer) for each in self.carried.current[group])
            self._groups.append(Group(group, self.prompts[group], completions))
            self.on_group(self._groups[-1])

    def _submit(self) -> None:
        """Submit all unfinished completions. The oldest go first, in case the sampler has no room for all."""
        unfinished = [
            (self._first_request(group, index), completion)
            for group, completions in self.carried.current.items()
            for index, completion in enumerate(completions)
            if group in self.prompts and not completion.finish_reason
        ]
        requests = self.sampler.replica.from_leader([each.continued(start) for start, each in unfinished])
        self.sampler.submit(requests)
        self._in_flight = len(requests)
        self.stats.recomputed_tokens = sum(len(each.ids) for _, each in unfinished)

    def _first_request(self, group: int, index: int) -> Request:
        seed = derive_seed(self.context.seed, group, index)
        return Request(group * self.limits.group_size + index, self.prompts[group].ids, seed, self.context.options)

    def _step_until_next_check(self) -> None:
        steps = min(max(self.context.options.max_tokens // CHECKS_PER_COMPLETION, 1), MAX_CHECK_STEPS)
        for _ in range(1 if self.sampler.replica.is_remote else steps):  # a server runs on by itself
            if self._in_flight:
                self._add_responses(self.sampler.step(), self._in_flight)
                progress.advance()

    def _add_responses(self, responses: Sequence[Response], in_flight: int) -> None:
        self._in_flight -= len(responses)
        if not self.sampler.replica.is_leader:
            return
        self.stats.add_step(self.sampler.replica, in_flight, responses)
        for response in responses:
            group, index = divmod(response.request_id, self.limits.group_size)
            completions = list(self.carried.current[group])
            completions[index] = completions[index].extended(
                self._first_request(group, index), response, self.context.policy_version, self.context.tokenizer
            )
            assert completions[index].finish_reason or not in_flight, "the sampler ended a completion early"
            self.carried.current[group] = tuple(completions)
            if all(each.finish_reason for each in completions):
                self._newly_finished.append(group)

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        """Keep a reward's or a server's UserError for later. The other ranks are waiting for this one's news."""
        try:
            yield
        except UserError as error:
            self._error = self._error or error
