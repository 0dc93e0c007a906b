"""Plays episodes on the event loop of the plugins, and keeps their time limits from outside it."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from hybrid_grpo.rewards.awaiting import event_loop
from hybrid_grpo.rewards.reward import place
from hybrid_grpo.rewards.swift_turns import RolloutInferRequest
from hybrid_grpo.rollout.episodes.episode import Engine, Episode, call
from hybrid_grpo.rollout.episodes.failures import explained
from hybrid_grpo.rollout.episodes.replies import Misuse
from hybrid_grpo.rollout.episodes.rules import Episodes
from hybrid_grpo.rollout.episodes.start import begin_transcripts, first_request
from hybrid_grpo.rollout.episodes.threads import DaemonThreads
from hybrid_grpo.rollout.episodes.transcript import Transcript
from hybrid_grpo.rollout.player import Draw, Finished
from hybrid_grpo.rollout.sampler import Request, Response
from hybrid_grpo.runtime.records import Completion, Prompt


@dataclass
class _Seat:
    """A coroutine under way: an episode, or the start of a group under the number of its first."""

    row: Prompt
    numbers: range  # of its group
    task: Future[Any]
    episode: Episode | None = None  # once it has had a turn
    reply: Future[Response] | None = None  # while it waits for the sampler


@dataclass
class ManyTurns:
    """Only the thread that samples touches it. The coroutines post calls for that thread to make."""

    draw: Draw
    rules: Episodes
    _seats: dict[int, _Seat] = field(default_factory=dict)
    _episodes: dict[int, Episode] = field(default_factory=dict)
    _deadlines: dict[int, float] = field(default_factory=dict)  # of those that the scheduler has, the earliest first
    _posted: SimpleQueue[tuple[int, Callable[[], None]]] = field(default_factory=SimpleQueue)
    _openers: dict[range, list[Request]] = field(default_factory=dict)
    _requests: list[Request] = field(default_factory=list)
    _finished: list[Finished] = field(default_factory=list)

    def __post_init__(self) -> None:
        vars(self.rules.scheduler)["infer_engine"] = Engine()
        event_loop().set_default_executor(DaemonThreads())  # also behind a plugin's own asyncio.to_thread

    @property
    def has_plans(self) -> bool:
        return bool(self._seats)

    def begin(self, group: int, prompt: Prompt, numbers: range) -> None:
        requests = [first_request(prompt, f"{group}-{index}") for index in range(len(numbers))]

        async def start() -> tuple[Prompt, list[Transcript]]:
            await call(self.rules.scheduler.on_trajectory_start, requests)
            return begin_transcripts(self.rules, prompt, requests)

        self._launch(numbers[0], prompt, numbers, start(), partial(self._started, group, requests))

    def answer(self, responses: Sequence[Response]) -> None:
        for response in responses:
            seat = self._seats[number := response.request_id]
            assert seat.reply
            reply, seat.reply, seat.episode = seat.reply, None, self._episodes[number]
            self._deadlines[number] = time.monotonic() + self.rules.settings.tool_timeout
            seat.episode.record(response)
            reply.set_result(response)

    def take(self, wait: bool) -> tuple[list[Request], list[Finished]]:
        now = time.monotonic()  # first: what was posted in time is seen below, however long that takes
        patience = next(iter(self._deadlines.values()), now) - now if wait and not self._finished else 0
        with suppress(Empty):
            while True:
                number, action = self._posted.get(timeout=max(patience, 0))
                patience = 0
                if number in self._seats:
                    self._deadlines.pop(number, None)
                    action()
        while self._deadlines and self._deadlines[number := next(iter(self._deadlines))] <= now:
            self._give_up(number)
        news, self._requests, self._finished = (self._requests, self._finished), [], []
        return news

    def close(self) -> None:
        for seat in self._seats.values():
            seat.task.cancel()

    def _launch[T](
        self, number: int, row: Prompt, numbers: range, work: Coroutine[Any, Any, T], then: Callable[[int, T], None]
    ) -> None:
        async def reporting() -> None:
            try:
                self._posted.put((number, partial(then, number, await work)))
            except (Exception, SystemExit) as error:  # a plugin's sys.exit(0) must not pass for a finished run
                self._posted.put((number, partial(self._fail, number, error)))

        self._seats[number] = _Seat(row, numbers, asyncio.run_coroutine_threadsafe(reporting(), event_loop()))
        self._deadlines[number] = time.monotonic() + self.rules.settings.tool_timeout

    def _started(
        self, group: int, requests: Sequence[RolloutInferRequest], first: int, start: tuple[Prompt, list[Transcript]]
    ) -> None:
        seat, (prompt, transcripts) = self._seats[first], start
        room = len(seat.row.ids) + self.rules.max_tokens - len(prompt.ids)
        self._openers[seat.numbers] = []
        for index, number in enumerate(seat.numbers):
            episode = Episode(number, (group, index), prompt, room, self.draw, transcripts[index], self._sample)
            self._episodes[number] = episode
            self._launch(number, seat.row, seat.numbers, episode.play(requests[index]), self._end)

    async def _sample(self, request: Request) -> Response:
        reply: Future[Response] = Future()
        reply.set_running_or_notify_cancel()
        self._posted.put((request.id, partial(self._ask, request, reply)))
        return await asyncio.wrap_future(reply)

    def _ask(self, request: Request, reply: Future[Response]) -> None:
        seat = self._seats[request.id]
        if seat.reply:
            self._fail(request.id, Misuse("asked for two turns of one episode at once. Await each in turn."))
        seat.reply = reply
        if seat.episode:
            self._requests.append(request)
            return
        # A group's first requests go in together, so that its prompt is computed once.
        self._openers[seat.numbers].append(request)
        if len(self._openers[seat.numbers]) == len(seat.numbers):
            self._requests += sorted(self._openers.pop(seat.numbers), key=lambda each: each.id)

    def _end(self, number: int, completion: Completion) -> None:
        if self._seats[number].reply:
            self._fail(number, Misuse("ended an episode whose turn was being sampled. Await each turn."))
        self._seats.pop(number).task.cancel()
        self._finished.append((number, self._episodes.pop(number).prompt, completion))

    def _give_up(self, number: int) -> None:
        del self._deadlines[number]
        seat, late = self._seats[number], f"took over --tool_timeout {self.rules.settings.tool_timeout:g} seconds"
        if seat.episode is None:
            self._fail(number, Misuse(f"{late} to start an episode. Mend it, or raise that limit."))
            return
        effect = "Such an episode ends there, is scored as it stands, and counts in episodes/timeout_ratio."
        self.rules.say_once("late", f"{late} on {place(seat.row)}. {effect}")
        self._end(number, seat.episode.completion(timed_out=True))

    def _fail(self, number: int, error: BaseException) -> None:
        raise explained(str(self.rules.settings.multi_turn_scheduler), place(self._seats[number].row), error) from error
