"""Plays episodes on the event loop of the plugins, and keeps their time limits from outside it."""

import asyncio
import ctypes
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from hybrid_grpo.plugins.loader import event_loop
from hybrid_grpo.plugins.swift import RolloutInferRequest
from hybrid_grpo.records import Completion, Prompt
from hybrid_grpo.rewards.base import place
from hybrid_grpo.rollout.base import Request, Response
from hybrid_grpo.rollout.driver import Finished, SamplingContext
from hybrid_grpo.rollout.multi_turn.episode import Engine, Episode, call, explained
from hybrid_grpo.rollout.multi_turn.scheduler import (
    Episodes,
    SchedulerError,
    Tokens,
    as_json,
    common_length,
    messages_of,
)
from hybrid_grpo.rollout.multi_turn.transcript import Transcript, opening


class DaemonThreads(ThreadPoolExecutor):
    """A thread for each call. A pool's threads would run out as calls hang, and Python waits for them at exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return _Call(partial(function, *args, **kwargs))


class _Cancelled(BaseException):
    """Not an Exception, which a tool may well catch."""


class _Call(Future[Any]):
    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._lock, self._interruptible = threading.Lock(), True
        self._thread = threading.Thread(target=self._run, args=(function,), name="scheduler", daemon=True)
        self._thread.start()

    def cancel(self) -> bool:
        """Raises in the thread when it next runs Python code, so that an endless loop stops taking the GIL."""
        with self._lock:
            if self._interruptible:
                self._interruptible = False
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Cancelled))
        return False

    def _run(self, function: Callable[[], Any]) -> None:
        with suppress(_Cancelled):
            try:
                settle = partial(self.set_result, function())
            except StopIteration as error:  # asyncio can't pass this one on, and the caller would wait for ever
                settle = partial(self.set_exception, RuntimeError(f"the function raised {error!r}"))
            except (Exception, SystemExit) as error:
                settle = partial(self.set_exception, error)
            with self._lock:
                wanted, self._interruptible = self._interruptible, False
            if wanted:
                settle()


def first_request(prompt: Prompt, uuid: str) -> RolloutInferRequest:
    columns = deepcopy(dict(prompt.columns))
    columns.pop("messages", None)
    return RolloutInferRequest(deepcopy([*map(dict, prompt.messages)]), columns.pop("tools", None), columns, uuid)


def begin_transcripts(
    rules: Episodes, row: Prompt, requests: Sequence[RolloutInferRequest]
) -> tuple[Prompt, list[Transcript]]:
    """The group's prompt is what its requests have in common. The rest of each starts its episode, masked."""
    where, tools = place(row), row.columns.get("tools")
    transcripts, prompts, unedited = [], [], as_json([row.messages, tools])
    for request in requests:
        messages, template = messages_of(request), rules.template.with_tools(request.tools, where)
        if request.tools and not template.is_hermes:
            rules.say_once("tools", f"has tools on {where}. The model sees them only with --agent_template hermes.")
        transcripts.append(Transcript(rules, template, where, messages, Tokens()))
        if as_json([messages, request.tools]) == unedited:
            prompts.append(row)
        else:
            text = opening(template, messages, where)
            prompts.append(replace(row, messages=tuple(messages), text=text, ids=tuple(template.encode([text])[0])))
    if (growth := max(len(prompt.ids) for prompt in prompts) - len(row.ids)) >= rules.max_tokens:
        raise SchedulerError(
            f"made the prompt {growth} tokens longer, which leaves none of the episode's {rules.max_tokens}. "
            f"Raise --{rules.settings.length_flag}."
        )
    shared = prompts[0].ids[: common_length(*{prompt.ids for prompt in prompts})]
    if not shared:
        raise SchedulerError(
            "gave a group's prompts different first tokens. Start them all with the same system message."
        )
    common = prompts[0]
    if any(prompt.ids != shared for prompt in prompts):
        common = replace(row, ids=shared, text=str(rules.tokenizer.decode(shared, clean_up_tokenization_spaces=False)))
    rests = (Tokens.given(prompt.ids[len(shared) :]) for prompt in prompts)
    return common, [replace(each, past=rest) for each, rest in zip(transcripts, rests, strict=True)]


@dataclass
class _Seat:
    """A coroutine under way: an episode, or the start of a group under the number of its first."""

    row: Prompt
    numbers: range  # of its group
    task: Future[Any]
    episode: Episode | None = None  # once it has had a turn
    reply: Future[Response] | None = None  # while it waits for the sampler


@dataclass
class MultiTurnDriver:
    """Only the thread that samples touches it. The coroutines post calls for that thread to make."""

    draw: SamplingContext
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
    def has_pending(self) -> bool:
        return bool(self._seats)

    def begin(self, group: int, prompt: Prompt, numbers: range) -> None:
        requests = [first_request(prompt, f"{group}-{index}") for index in range(len(numbers))]

        async def start() -> tuple[Prompt, list[Transcript]]:
            await call(self.rules.scheduler.on_trajectory_start, requests)
            return begin_transcripts(self.rules, prompt, requests)

        self._launch(numbers[0], prompt, numbers, start(), partial(self._started, group, requests))

    def answer(self, responses: Sequence[Response]) -> None:
        for response in responses:
            shard_spec = self._seats[number := response.request_id]
            assert shard_spec.reply
            reply, shard_spec.reply, shard_spec.episode = shard_spec.reply, None, self._episodes[number]
            self._deadlines[number] = time.monotonic() + self.rules.settings.tool_timeout
            shard_spec.episode.record(response)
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
        for shard_spec in self._seats.values():
            shard_spec.task.cancel()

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
        shard_spec, (prompt, transcripts) = self._seats[first], start
        room = len(shard_spec.row.ids) + self.rules.max_tokens - len(prompt.ids)
        self._openers[shard_spec.numbers] = []
        for index, number in enumerate(shard_spec.numbers):
            episode = Episode(number, (group, index), prompt, room, self.draw, transcripts[index], self._sample)
            self._episodes[number] = episode
            self._launch(number, shard_spec.row, shard_spec.numbers, episode.play(requests[index]), self._end)

    async def _sample(self, request: Request) -> Response:
        reply: Future[Response] = Future()
        reply.set_running_or_notify_cancel()
        self._posted.put((request.id, partial(self._ask, request, reply)))
        return await asyncio.wrap_future(reply)

    def _ask(self, request: Request, reply: Future[Response]) -> None:
        shard_spec = self._seats[request.id]
        if shard_spec.reply:
            self._fail(request.id, SchedulerError("asked for two turns of one episode at once. Await each in turn."))
        shard_spec.reply = reply
        if shard_spec.episode:
            self._requests.append(request)
            return
        # A group's first requests go in together, so that its prompt is computed once.
        self._openers[shard_spec.numbers].append(request)
        if len(self._openers[shard_spec.numbers]) == len(shard_spec.numbers):
            self._requests += sorted(self._openers.pop(shard_spec.numbers), key=lambda each: each.id)

    def _end(self, number: int, completion: Completion) -> None:
        if self._seats[number].reply:
            self._fail(number, SchedulerError("ended an episode whose turn was being sampled. Await each turn."))
        self._seats.pop(number).task.cancel()
        self._finished.append((number, self._episodes.pop(number).prompt, completion))

    def _give_up(self, number: int) -> None:
        del self._deadlines[number]
        shard_spec, late = self._seats[number], f"took over --tool_timeout {self.rules.settings.tool_timeout:g} seconds"
        if shard_spec.episode is None:
            self._fail(number, SchedulerError(f"{late} to start an episode. Mend it, or raise that limit."))
            return
        effect = "Such an episode ends there, is scored as it stands, and counts in episodes/timeout_ratio."
        self.rules.say_once("late", f"{late} on {place(shard_spec.row)}. {effect}")
        self._end(number, shard_spec.episode.completion(timed_out=True))

    def _fail(self, number: int, error: BaseException) -> None:
        raise explained(str(self.rules.settings.multi_turn_scheduler), place(self._seats[number].row), error) from error
