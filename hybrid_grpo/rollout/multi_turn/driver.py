"""The multi-turn driver: runs episodes on the plugins' event loop, and enforces their timeouts from outside it."""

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
from hybrid_grpo.rewards.base import describe_row
from hybrid_grpo.rollout.base import Request, Response
from hybrid_grpo.rollout.driver import FinishedCompletion, SamplingContext
from hybrid_grpo.rollout.multi_turn.episode import Episode, InferEngine, call_method, scheduler_failure
from hybrid_grpo.rollout.multi_turn.scheduler import (
    MultiTurnContext,
    SchedulerError,
    Tokens,
    as_json,
    common_prefix_length,
    messages_of,
)
from hybrid_grpo.rollout.multi_turn.transcript import Transcript, render_prompt


def _make_first_request(prompt: Prompt, uuid: str) -> RolloutInferRequest:
    columns = deepcopy(dict(prompt.columns))
    columns.pop("messages", None)
    return RolloutInferRequest(deepcopy([*map(dict, prompt.messages)]), columns.pop("tools", None), columns, uuid)


def _start_transcripts(
    multi_turn: MultiTurnContext, row: Prompt, requests: Sequence[RolloutInferRequest]
) -> tuple[Prompt, list[Transcript]]:
    """Return the group's prompt and each episode's transcript, after the scheduler has edited the `requests`.

    The group's prompt is the requests' common prefix. The rest of each request starts its episode, masked.
    """
    where, tools = describe_row(row), row.columns.get("tools")
    transcripts, prompts, unedited = [], [], as_json([row.messages, tools])
    for request in requests:
        messages, template = messages_of(request), multi_turn.template.with_tools(request.tools, where)
        if request.tools and not template.is_hermes:
            multi_turn.warn_once(
                "tools", f"has tools on {where}. The model sees them only with --agent_template hermes."
            )
        transcripts.append(Transcript(multi_turn, template, where, messages, Tokens()))
        if as_json([messages, request.tools]) == unedited:
            prompts.append(row)
        else:
            text = render_prompt(template, messages, where)
            prompts.append(replace(row, messages=tuple(messages), text=text, ids=tuple(template.encode([text])[0])))
    if (growth := max(len(prompt.ids) for prompt in prompts) - len(row.ids)) >= multi_turn.max_tokens:
        raise SchedulerError(
            f"made the prompt {growth} tokens longer, which leaves none of the episode's {multi_turn.max_tokens}. "
            f"Raise --{multi_turn.settings.length_flag}."
        )
    shared = prompts[0].ids[: common_prefix_length(*{prompt.ids for prompt in prompts})]
    if not shared:
        raise SchedulerError(
            "gave a group's prompts different first tokens. Start them all with the same system message."
        )
    common = prompts[0]
    if any(prompt.ids != shared for prompt in prompts):
        common = replace(
            row, ids=shared, text=str(multi_turn.tokenizer.decode(shared, clean_up_tokenization_spaces=False))
        )
    suffixes = (Tokens.masked(prompt.ids[len(shared) :]) for prompt in prompts)
    return common, [replace(each, past=rest) for each, rest in zip(transcripts, suffixes, strict=True)]


@dataclass
class _Running:
    """A running coroutine: an episode, or a group's `on_trajectory_start`, under its first completion's number."""

    row: Prompt
    request_ids: range  # of its group
    task: Future[Any]
    episode: Episode | None = None  # once it has had a turn
    reply: Future[Response] | None = None  # while it waits for the sampler


@dataclass
class MultiTurnDriver:
    """A RolloutDriver in which each completion is an episode, steered by the user's scheduler.

    Only the sampling thread touches its state. The coroutines post callbacks, which that thread runs in `poll`.
    """

    context: SamplingContext
    multi_turn: MultiTurnContext
    _running: dict[int, _Running] = field(default_factory=dict)
    _episodes: dict[int, Episode] = field(default_factory=dict)
    # For the episodes that are waiting for the user's scheduler, earliest first.
    _deadlines: dict[int, float] = field(default_factory=dict)
    _posted: SimpleQueue[tuple[int, Callable[[], None]]] = field(default_factory=SimpleQueue)
    _first_requests: dict[range, list[Request]] = field(default_factory=dict)
    _requests: list[Request] = field(default_factory=list)
    _finished: list[FinishedCompletion] = field(default_factory=list)

    def __post_init__(self) -> None:
        vars(self.multi_turn.scheduler)["infer_engine"] = InferEngine()
        event_loop().set_default_executor(DaemonThreads())  # a plugin's own asyncio.to_thread uses it too

    @property
    def has_pending(self) -> bool:
        return bool(self._running)

    def start_group(self, group: int, prompt: Prompt, request_ids: range) -> None:
        requests = [_make_first_request(prompt, f"{group}-{index}") for index in range(len(request_ids))]

        async def start() -> tuple[Prompt, list[Transcript]]:
            await call_method(self.multi_turn.scheduler.on_trajectory_start, requests)
            return _start_transcripts(self.multi_turn, prompt, requests)

        self._launch(request_ids[0], prompt, request_ids, start(), partial(self._start_episodes, group, requests))

    def add_responses(self, responses: Sequence[Response]) -> None:
        for response in responses:
            number = response.request_id
            running = self._running[number]
            assert running.reply
            reply, running.reply = running.reply, None
            running.episode = self._episodes[number]
            self._deadlines[number] = time.monotonic() + self.multi_turn.settings.tool_timeout
            running.episode.record(response)
            reply.set_result(response)

    def poll(self, wait: bool) -> tuple[list[Request], list[FinishedCompletion]]:
        now = time.monotonic()  # read first, so that time spent on the callbacks below can't cause a timeout
        timeout = next(iter(self._deadlines.values()), now) - now if wait and not self._finished else 0
        with suppress(Empty):
            while True:
                number, action = self._posted.get(timeout=max(timeout, 0))
                timeout = 0
                if number in self._running:
                    self._deadlines.pop(number, None)
                    action()
        while self._deadlines and self._deadlines[number := next(iter(self._deadlines))] <= now:
            self._time_out(number)
        result, self._requests, self._finished = (self._requests, self._finished), [], []
        return result

    def close(self) -> None:
        for running in self._running.values():
            running.task.cancel()

    def _launch[T](
        self,
        number: int,
        row: Prompt,
        request_ids: range,
        work: Coroutine[Any, Any, T],
        on_done: Callable[[int, T], None],
    ) -> None:
        """Run `work` on the event loop, and post `on_done` with its result to the sampling thread."""

        async def run_and_post() -> None:
            try:
                self._posted.put((number, partial(on_done, number, await work)))
            except (Exception, SystemExit) as error:  # a plugin's sys.exit(0) must not look like a finished run
                self._posted.put((number, partial(self._fail, number, error)))

        self._running[number] = _Running(
            row, request_ids, asyncio.run_coroutine_threadsafe(run_and_post(), event_loop())
        )
        self._deadlines[number] = time.monotonic() + self.multi_turn.settings.tool_timeout

    def _start_episodes(
        self, group: int, requests: Sequence[RolloutInferRequest], first: int, start: tuple[Prompt, list[Transcript]]
    ) -> None:
        running, (prompt, transcripts) = self._running[first], start
        max_tokens = len(running.row.ids) + self.multi_turn.max_tokens - len(prompt.ids)
        self._first_requests[running.request_ids] = []
        for index, number in enumerate(running.request_ids):
            episode = Episode(
                number, (group, index), prompt, max_tokens, self.context, transcripts[index], self._sample
            )
            self._episodes[number] = episode
            self._launch(number, running.row, running.request_ids, episode.run(requests[index]), self._finish)

    async def _sample(self, request: Request) -> Response:
        reply: Future[Response] = Future()
        reply.set_running_or_notify_cancel()
        self._posted.put((request.id, partial(self._queue_request, request, reply)))
        return await asyncio.wrap_future(reply)

    def _queue_request(self, request: Request, reply: Future[Response]) -> None:
        running = self._running[request.id]
        if running.reply:
            self._fail(request.id, SchedulerError("asked for two turns of one episode at once. Await each in turn."))
        running.reply = reply
        if running.episode:
            self._requests.append(request)
            return
        # A group's first requests are submitted together, so that its prompt is computed once.
        self._first_requests[running.request_ids].append(request)
        if len(self._first_requests[running.request_ids]) == len(running.request_ids):
            self._requests += sorted(self._first_requests.pop(running.request_ids), key=lambda each: each.id)

    def _finish(self, number: int, completion: Completion) -> None:
        if self._running[number].reply:
            self._fail(number, SchedulerError("ended an episode whose turn was being sampled. Await each turn."))
        self._running.pop(number).task.cancel()
        self._finished.append((number, self._episodes.pop(number).prompt, completion))

    def _time_out(self, number: int) -> None:
        del self._deadlines[number]
        running = self._running[number]
        late = f"took over --tool_timeout {self.multi_turn.settings.tool_timeout:g} seconds"
        if running.episode is None:
            self._fail(number, SchedulerError(f"{late} to start an episode. Fix the scheduler, or raise that limit."))
            return
        effect = "Such an episode ends there, is scored as it is, and counts in episodes/timeout_ratio."
        self.multi_turn.warn_once("late", f"{late} on {describe_row(running.row)}. {effect}")
        self._finish(number, running.episode.completion(timed_out=True))

    def _fail(self, number: int, error: BaseException) -> None:
        name = str(self.multi_turn.settings.multi_turn_scheduler)
        raise scheduler_failure(name, describe_row(self._running[number].row), error) from error


class DaemonThreads(ThreadPoolExecutor):
    """Starts a daemon thread for each call. A pool would run out as calls hang, and Python would join it at exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return _ThreadCall(partial(function, *args, **kwargs))


class _Cancelled(BaseException):
    """Raised inside a cancelled call. It is not an Exception, because a tool may catch those."""


class _ThreadCall(Future[Any]):
    """The future of a function that runs on its own thread."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._lock, self._interruptible = threading.Lock(), True
        self._thread = threading.Thread(target=self._run, args=(function,), name="scheduler", daemon=True)
        self._thread.start()

    def cancel(self) -> bool:
        """Raise _Cancelled in the thread when it next runs Python code, so that an endless loop releases the GIL."""
        with self._lock:
            if self._interruptible:
                self._interruptible = False
                thread = ctypes.c_ulong(self._thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Cancelled))
        return False

    def _run(self, function: Callable[[], Any]) -> None:
        with suppress(_Cancelled):
            try:
                set_outcome = partial(self.set_result, function())
            except StopIteration as error:  # asyncio can't propagate StopIteration, so the caller would hang
                set_outcome = partial(self.set_exception, RuntimeError(f"the function raised {error!r}"))
            except (Exception, SystemExit) as error:
                set_outcome = partial(self.set_exception, error)
            with self._lock:
                wanted, self._interruptible = self._interruptible, False
            if wanted:
                set_outcome()
