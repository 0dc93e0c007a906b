"""Turns a step's prompts into groups of completions, spread over the engine's replicas."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from math import ceil
from statistics import fmean

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.distributed import progress
from hybrid_grpo.errors import UserError
from hybrid_grpo.records import Completion, Group, Metrics, Prompt
from hybrid_grpo.rollout.base import Replica, Request, Response, Sampler, SamplingOptions
from hybrid_grpo.rollout.driver import RolloutDriver, SamplingContext, SingleTurnDriver
from hybrid_grpo.rollout.multi_turn.driver import MultiTurnDriver
from hybrid_grpo.rollout.multi_turn.scheduler import Episodes


def assign_to_replicas(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Places in `lengths`, as `count` shares whose sizes differ by one at most and whose sums are close."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for hand in batched(sorted(range(len(lengths)), key=lambda place: -lengths[place]), count):
        for place, index in zip(hand, sorted(range(count), key=loads.__getitem__), strict=False):
            shares[index].append(place)
            loads[index] += lengths[place]
    return [sorted(share) for share in shares]


class PromptQueue:
    """A leader's view of the groups that no replica has begun.

    As many as the replicas run at once are dealt out by prompt length, the same way every time. No one knows how long
    completions will be, so each further group goes to the first replica that has room for it.
    """

    def __init__(self, replica: Replica, prompt_lengths: Sequence[int], group_size: int) -> None:
        places = range(len(prompt_lengths))
        self._capacity, self._group_size = replica.capacity or 0, group_size
        dealt = ceil(self._capacity / group_size) * replica.count if self._capacity and replica.count > 1 else None
        self._mine = assign_to_replicas(prompt_lengths[:dealt], replica.count)[replica.index]
        # The longest first, so that what is left at the end is cheap.
        self._rest = sorted(places[dealt:], key=lambda place: -prompt_lengths[place]) if dealt else []
        self._next = replica.new_counter() if self._rest else None

    def __bool__(self) -> bool:
        """Whether there may be more to take."""
        return bool(self._mine or self._next)

    def take(self, unfinished: int) -> list[int]:
        """The places of the groups to begin now, on a replica with so many unfinished completions."""
        taken, self._mine = self._mine, []
        while self._next and unfinished + len(taken) * self._group_size < self._capacity:
            if (number := self._next()) < len(self._rest):
                taken.append(self._rest[number])
            else:
                self._next = None
        return taken


@dataclass
class RolloutStats:
    """Of one replica in one call of `sample_groups`, which fills it in on the leader."""

    seconds: float = 0.0
    waited: float = 0.0  # of these, for a multi-turn scheduler, with no request in flight
    preemptions: int | None = 0  # None if the sampler can't tell

    def count(self, responses: Sequence[Response]) -> None:
        self.preemptions = _total([self.preemptions, *(response.preemptions for response in responses)])


def rollout_metrics(calls: Sequence[Sequence[RolloutStats]]) -> Metrics:
    """`calls` has every rank's effort in each call. A replica is idle from its own end to that of the slowest."""
    idle = 0.0
    for replica_stats in calls:
        leaders = [stats for stats in replica_stats if stats.seconds]
        idle += max(each.seconds for each in leaders) - fmean(each.seconds - each.waited for each in leaders)
    preemptions = _total([stats.preemptions for replica_stats in calls for stats in replica_stats])
    return {"rollout/idle_time": idle} | ({} if preemptions is None else {"rollout/preemptions": preemptions})


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


type Orders = tuple[list[Request], bool]  # what to submit before the next engine step, and whether more may follow


def sample_groups(
    sampler: Sampler,
    prompts: Sequence[tuple[int, Prompt]],
    *,
    num_generations: int,
    options: SamplingOptions,
    seed: int,
    tokenizer: PreTrainedTokenizerBase,
    episodes: Episodes | None = None,
    on_group: Callable[[Group], None] | None = None,
    stats: RolloutStats | None = None,
) -> list[Group]:
    """This replica's groups on its leader, in the order of `prompts`, and none on its other ranks.

    `prompts` is the whole step's (group id, prompt) list, the same on every rank. The leader calls `on_group` with
    each group as soon as its last completion has finished. A UserError from that call or from a scheduler is raised
    on the leader alone, once the sampler is idle.
    """
    if not sampler.replica.is_leader:
        _run(sampler, None)
        return []
    start, stats = time.perf_counter(), stats or RolloutStats()
    draw = SamplingContext(options, seed, tokenizer, sampler.policy_version)
    queue = PromptQueue(sampler.replica, [len(prompt.ids) for _, prompt in prompts], num_generations)
    driver: RolloutDriver = MultiTurnDriver(draw, episodes) if episodes else SingleTurnDriver(draw)
    with closing(driver):
        leader = _Leader(prompts, num_generations, queue, driver, on_group, stats)
        _run(sampler, leader)
    if leader.error:
        raise leader.error
    stats.seconds = time.perf_counter() - start
    return [group for _, group in sorted(leader.groups.items())]


def _run(sampler: Sampler, leader: "_Leader | None") -> None:
    """All ranks of a replica make the same calls. Once the last orders are out, they need no further word."""
    in_flight, more = 0, True
    orders: Orders = leader.orders([], idle=True) if leader else ([], more)
    while more or in_flight:
        if more:
            requests, more = sampler.replica.from_leader(orders)
            if requests:
                sampler.submit(requests)
            in_flight += len(requests)
        responses = sampler.step() if in_flight else []
        in_flight -= len(responses)
        progress.advance()
        if leader:
            orders = leader.orders(responses, idle=not in_flight)


@dataclass
class _Leader:
    prompts: Sequence[tuple[int, Prompt]]
    size: int
    queue: PromptQueue
    driver: RolloutDriver
    on_group: Callable[[Group], None] | None
    stats: RolloutStats

    def __post_init__(self) -> None:
        self.groups: dict[int, Group] = {}  # by place in the prompts
        self.error: UserError | None = None
        self._members: dict[int, dict[int, Completion]] = defaultdict(dict)
        self._unfinished = 0

    def orders(self, responses: Sequence[Response], idle: bool) -> Orders:
        """`responses` are those of the last engine step."""
        self.stats.count(responses)
        try:
            if not self.error:
                self.driver.answer(responses)
                requests = self._take(wait=False)
                for place in self.queue.take(self._unfinished):
                    self.driver.begin(*self.prompts[place], range(place * self.size, (place + 1) * self.size))
                    self._unfinished += self.size
                requests += self._take(wait=idle and not requests)
                return requests, bool(self.queue) or self.driver.has_pending
        except UserError as error:
            self.error = error
        return [], False

    def _take(self, wait: bool) -> list[Request]:
        start = time.perf_counter()
        requests, finished = self.driver.take(wait)
        if wait:
            self.stats.waited += time.perf_counter() - start
        for number, prompt, completion in finished:
            place = number // self.size
            self._members[place][number] = completion
            self._unfinished -= 1
            if len(self._members[place]) == self.size:
                members = tuple(member for _, member in sorted(self._members.pop(place).items()))
                self.groups[place] = Group(self.prompts[place][0], prompt, members)
                if self.on_group:
                    self.on_group(self.groups[place])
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
