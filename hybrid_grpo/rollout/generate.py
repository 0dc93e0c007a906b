"""The generation loop: turns prompts into groups of completions, spread over the sampler's replicas.

A replica is one tensor-parallel copy of the sampler. Its leader rank schedules the requests, and broadcasts them to the
replica's other ranks.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched, count
from math import ceil

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.distributed import progress, stop
from hybrid_grpo.errors import UserError
from hybrid_grpo.records import Completion, Group, Prompt
from hybrid_grpo.rollout.base import Replica, Request, Response, Sampler, SamplingOptions
from hybrid_grpo.rollout.driver import RolloutDriver, SamplingContext, SingleTurnDriver
from hybrid_grpo.rollout.multi_turn.driver import MultiTurnDriver
from hybrid_grpo.rollout.multi_turn.scheduler import MultiTurnContext
from hybrid_grpo.rollout.stats import RolloutStats

type NewRequests = tuple[list[Request], bool]  # to submit before the next engine step, and whether more may follow

STOP_CHECK_STEPS = 4  # engine steps between the leader's broadcasts, once it has no more requests to send


def sample_groups(
    sampler: Sampler,
    prompts: Sequence[tuple[int, Prompt]],
    *,
    num_generations: int,
    options: SamplingOptions,
    seed: int,
    tokenizer: PreTrainedTokenizerBase,
    episodes: MultiTurnContext | None = None,
    on_group: Callable[[Group], None] | None = None,
    stats: RolloutStats | None = None,
) -> list[Group]:
    """Sample this replica's share of the prompts. Return its groups on the leader, and [] on the other ranks.

    `prompts` is the full list of (group id, prompt), the same on every rank. Groups are returned in that order. The
    leader calls `on_group` with each group as soon as its last completion has finished. A UserError from that call or
    from a multi-turn scheduler is raised on the leader alone, once the sampler is idle.

    On a stop request, all ranks of the replica drop their requests and raise `stop.Interrupted`.
    """
    if options.stop_words:
        sampler.use_tokenizer(tokenizer)
    if not sampler.replica.is_leader:
        _run_engine(sampler, None)
        return []
    start, stats = time.perf_counter(), stats or RolloutStats()
    context = SamplingContext(options, seed, tokenizer, sampler.policy_version)
    queue = PromptQueue(sampler.replica, [len(prompt.ids) for _, prompt in prompts], num_generations)
    driver: RolloutDriver = MultiTurnDriver(context, episodes) if episodes else SingleTurnDriver(context)
    with closing(driver):
        feeder = _RequestFeeder(prompts, num_generations, queue, driver, on_group, stats)
        _run_engine(sampler, feeder)
    if feeder.error:
        raise feeder.error
    stats.seconds = time.perf_counter() - start
    return [group for _, group in sorted(feeder.groups.items())]


@stop.abandonable()
def _run_engine(sampler: Sampler, feeder: "_RequestFeeder | None") -> None:
    """Submit requests and step the sampler until all have finished. Only the leader has a `feeder`.

    All ranks of a replica make the same calls, so the leader also decides when a stop request ends the loop.
    """
    in_flight, may_have_more, steps = 0, True, count(1)
    new_requests: NewRequests = feeder.schedule([], idle=True) if feeder else ([], may_have_more)
    while may_have_more or in_flight:
        if may_have_more or next(steps) % STOP_CHECK_STEPS == 0:
            (requests, may_have_more), stopping = sampler.replica.from_leader((new_requests, stop.is_due()))
            if stopping:
                sampler.abort()
                raise stop.Interrupted
            if requests:
                sampler.submit(requests)
            in_flight += len(requests)
        responses = sampler.step() if in_flight else []
        if in_flight:  # waiting for a scheduler or a tool is no progress
            progress.advance()
        if feeder:
            feeder.stats.add_step(sampler.replica, in_flight, responses)
            new_requests = feeder.schedule(responses, idle=in_flight == len(responses))
        in_flight -= len(responses)


class PromptQueue:
    """One replica's view of the groups that no replica has started.

    As many groups as the replicas can run at once are assigned up front, deterministically, by prompt length.
    Completion lengths are not known in advance, so each further group goes to the first replica that has room for it.
    """

    def __init__(self, replica: Replica, prompt_lengths: Sequence[int], group_size: int) -> None:
        self._capacity, self._group_size = replica.capacity or 0, group_size
        up_front = len(prompt_lengths)
        if self._capacity and replica.count > 1:
            up_front = ceil(self._capacity / group_size) * replica.count
        self._assigned = assign_to_replicas(prompt_lengths[:up_front], replica.count)[replica.index]
        # The longest first, so that what is left at the end is cheap.
        self._shared = sorted(range(up_front, len(prompt_lengths)), key=lambda position: -prompt_lengths[position])
        self._next_shared = replica.new_counter() if self._shared else None

    def __bool__(self) -> bool:
        """Whether there may be more to take."""
        return bool(self._assigned or self._next_shared)

    def take(self, unfinished: int) -> list[int]:
        """Return the positions of the prompts to start now, given this replica's number of unfinished completions."""
        taken, self._assigned = self._assigned, []
        while self._next_shared and unfinished + len(taken) * self._group_size < self._capacity:
            if (number := self._next_shared()) < len(self._shared):
                taken.append(self._shared[number])
            else:
                self._next_shared = None
        return taken


def assign_to_replicas(lengths: Sequence[int], replicas: int) -> list[list[int]]:
    """Split the indices of `lengths` into `replicas` shares of equal size, give or take one, with similar sums."""
    shares: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for batch in batched(sorted(range(len(lengths)), key=lambda position: -lengths[position]), replicas):
        for position, index in zip(batch, sorted(range(replicas), key=loads.__getitem__), strict=False):
            shares[index].append(position)
            loads[index] += lengths[position]
    return [sorted(share) for share in shares]


@dataclass
class _RequestFeeder:
    """Runs on a replica's leader: decides which requests to submit, and collects their completions into groups."""

    prompts: Sequence[tuple[int, Prompt]]
    group_size: int
    queue: PromptQueue
    driver: RolloutDriver
    on_group: Callable[[Group], None] | None
    stats: RolloutStats

    def __post_init__(self) -> None:
        self.groups: dict[int, Group] = {}  # by position in `prompts`
        self.error: UserError | None = None
        self._completions: dict[int, dict[int, Completion]] = defaultdict(dict)
        self._unfinished = 0

    def schedule(self, responses: Sequence[Response], idle: bool) -> NewRequests:
        """Process the last engine step's responses, and return what to submit next.

        `idle` means that no request is in flight. After a UserError, nothing more is submitted.
        """
        try:
            if not self.error:
                self.driver.add_responses(responses)
                requests = self._poll_driver(wait=False)
                for position in self.queue.take(self._unfinished):
                    self.driver.start_group(
                        *self.prompts[position], range(position * self.group_size, (position + 1) * self.group_size)
                    )
                    self._unfinished += self.group_size
                requests += self._poll_driver(wait=idle and not requests)
                return requests, bool(self.queue) or self.driver.has_pending
        except UserError as error:
            self.error = error
        return [], False

    def _poll_driver(self, wait: bool) -> list[Request]:
        """Return the driver's new requests, and add its finished completions to their groups."""
        start = time.perf_counter()
        requests, finished = self.driver.poll(wait)
        if wait:
            self.stats.waited += time.perf_counter() - start
        for number, prompt, completion in finished:
            position = number // self.group_size
            self._completions[position][number] = completion
            self._unfinished -= 1
            if len(self._completions[position]) == self.group_size:
                by_number = self._completions.pop(position)
                completions = tuple(by_number[key] for key in sorted(by_number))
                self.groups[position] = Group(self.prompts[position][0], prompt, completions)
                if self.on_group:
                    self.on_group(self.groups[position])
        return requests


def complete(sampler: Sampler, requests: Sequence[Request]) -> list[Response]:
    """Run an idle sampler until the leader's requests have finished, and return their responses in the same order."""
    requests = sampler.replica.from_leader(requests)
    sampler.submit(requests)
    finished: list[Response] = []
    while len(finished) < len(requests):
        finished += sampler.step()
    by_id = {response.request_id: response for response in finished}
    return [by_id[request.id] for request in requests]
