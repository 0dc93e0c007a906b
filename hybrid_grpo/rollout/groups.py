"""A step's prompts, turned into groups of completions."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.rollout.backlog import Backlog
from hybrid_grpo.rollout.effort import Effort
from hybrid_grpo.rollout.episodes.player import ManyTurns
from hybrid_grpo.rollout.episodes.rules import Episodes
from hybrid_grpo.rollout.player import Draw, OneTurn, Player
from hybrid_grpo.rollout.sampler import Request, Response, Sampler, SamplingOptions
from hybrid_grpo.runtime import progress
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Completion, Group, Prompt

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
    effort: Effort | None = None,
) -> list[Group]:
    """This replica's groups on its leader, in the order of `prompts`, and none on its other ranks.

    `prompts` is the whole step's (group id, prompt) list, the same on every rank. The leader calls `on_group` with
    each group as soon as its last completion has finished. A UserError from that call or from a scheduler is raised
    on the leader alone, once the sampler is idle.
    """
    if not sampler.replica.is_leader:
        _run(sampler, None)
        return []
    start, effort = time.perf_counter(), effort or Effort()
    draw = Draw(options, seed, tokenizer, sampler.policy_version)
    backlog = Backlog(sampler.replica, [len(prompt.ids) for _, prompt in prompts], num_generations)
    player: Player = ManyTurns(draw, episodes) if episodes else OneTurn(draw)
    with closing(player):
        leader = _Leader(prompts, num_generations, backlog, player, on_group, effort)
        _run(sampler, leader)
    if leader.error:
        raise leader.error
    effort.seconds = time.perf_counter() - start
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
    backlog: Backlog
    player: Player
    on_group: Callable[[Group], None] | None
    effort: Effort

    def __post_init__(self) -> None:
        self.groups: dict[int, Group] = {}  # by place in the prompts
        self.error: UserError | None = None
        self._members: dict[int, dict[int, Completion]] = defaultdict(dict)
        self._unfinished = 0

    def orders(self, responses: Sequence[Response], idle: bool) -> Orders:
        """`responses` are those of the last engine step."""
        self.effort.count(responses)
        try:
            if not self.error:
                self.player.answer(responses)
                requests = self._take(wait=False)
                for place in self.backlog.take(self._unfinished):
                    self.player.begin(*self.prompts[place], range(place * self.size, (place + 1) * self.size))
                    self._unfinished += self.size
                requests += self._take(wait=idle and not requests)
                return requests, bool(self.backlog) or self.player.has_plans
        except UserError as error:
            self.error = error
        return [], False

    def _take(self, wait: bool) -> list[Request]:
        start = time.perf_counter()
        requests, finished = self.player.take(wait)
        if wait:
            self.effort.waited += time.perf_counter() - start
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
