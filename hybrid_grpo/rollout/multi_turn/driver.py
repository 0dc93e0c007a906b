"""The multi-turn driver: runs episodes on the plugins' event loop, and enforces their timeouts from outside it."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

from hybrid_grpo.data.tools import tools_in
from hybrid_grpo.plugins.loader import event_loop
from hybrid_grpo.plugins.swift import MultiTurnScheduler, RolloutInferRequest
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
from hybrid_grpo.rollout.multi_turn.threads import DaemonThreads, call_and_wait, in_new_thread, user_traceback
from hybrid_grpo.rollout.multi_turn.tool_scheduler import GRACE, ToolRequest, ToolScheduler
from hybrid_grpo.rollout.multi_turn.transcript import Transcript, render_prompt

_LONGEST_POLL = 0.5  # seconds, so that the generation loop notices a stop request
_START_GRACE, _CLOSE_GRACE = 1.0, 5.0  # seconds that `close` waits for episodes that are starting, and then closing


def _make_first_request(scheduler: Any, prompt: Prompt, uuid: str) -> RolloutInferRequest:
    messages, columns = deepcopy([*map(dict, prompt.messages)]), deepcopy(dict(prompt.columns))
    if isinstance(scheduler, ToolScheduler):
        return scheduler.make_request(messages, columns, uuid)
    others = {name: value for name, value in columns.items() if name not in ("messages", "tools")}
    return RolloutInferRequest(messages, deepcopy(tools_in(prompt.columns)), others, uuid)


def _sequence_limit(multi_turn: MultiTurnContext, row: Prompt, prompt_length: int, turn_tokens: int) -> int:
    """Return the most tokens that an episode may have, including its prompt of `prompt_length` tokens.

    What an environment adds to the row's prompt is free, as far as the run has planned for it. A scheduler's isn't.
    """
    room = multi_turn.prompt_room if multi_turn.environments else 0
    free = max(len(row.ids), min(prompt_length, room))
    # With the scope total, a turn's limit is the episode's, and an evaluation may have its own.
    tokens = turn_tokens if multi_turn.settings.completion_length_limit_scope == "total" else multi_turn.max_tokens
    limit, flag = free + tokens, multi_turn.settings.length_flag
    if prompt_length > free and multi_turn.environments:
        problem = f"made a prompt of {prompt_length:,} tokens, and the run has planned for {free:,}."
        fix = f"Raise --max_length, which with --{flag} must fit in the model's context, or shorten the prompt."
        if prompt_length >= limit:
            raise SchedulerError(f"{problem} {fix}")
        multi_turn.warn_once("long", f"{problem} The rest counts against the episode's length. {fix}")
    if prompt_length >= limit:
        raise SchedulerError(
            f"made the prompt {prompt_length - free} tokens longer, which leaves none of the episode's "
            f"{tokens}. Raise --{flag}."
        )
    return limit


def _start_transcripts(
    multi_turn: MultiTurnContext, row: Prompt, requests: Sequence[RolloutInferRequest], stop_ids: Sequence[int]
) -> tuple[Prompt, list[Transcript]]:
    """Return the group's prompt and each episode's transcript, after the scheduler has edited the `requests`.

    The group's prompt is the requests' common prefix. The rest of each request starts its episode, masked.
    """
    where, tools = describe_row(row), tools_in(row.columns)
    transcripts, prompts, unedited = [], [], as_json([row.messages, tools])
    for request in requests:
        messages, template = messages_of(request), multi_turn.template.with_tools(request.tools, where)
        if request.tools and not template.shows_tools:
            multi_turn.warn_once(
                "tools", f"has tools on {where}. The model sees them only with --agent_template auto or hermes."
            )
        transcripts.append(Transcript(multi_turn, template, where, stop_ids, messages, Tokens()))
        if as_json([messages, request.tools]) == unedited and not multi_turn.environments:
            prompts.append(row)
        else:
            text = render_prompt(template, messages, where)
            prompts.append(replace(row, messages=tuple(messages), text=text, ids=tuple(template.encode([text])[0])))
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
    # Callbacks with the number of their coroutine, which may have ended since. One with None always runs.
    _posted: SimpleQueue[tuple[int | None, Callable[[], None]]] = field(default_factory=SimpleQueue)
    # Each request from its `on_trajectory_start` until its `on_trajectory_end` is started, with its row.
    _open: dict[int, tuple[RolloutInferRequest, Prompt]] = field(default_factory=dict)
    _ending: dict[int, Future[Any]] = field(default_factory=dict)  # ended episodes that are being scored and closed
    _closed: Future[None] = field(default_factory=Future)
    _first_requests: dict[range, list[Request]] = field(default_factory=dict)
    _requests: list[Request] = field(default_factory=list)
    _finished: list[FinishedCompletion] = field(default_factory=list)

    def __post_init__(self) -> None:
        vars(self.multi_turn.scheduler)["infer_engine"] = InferEngine()
        event_loop().set_default_executor(DaemonThreads())  # a plugin's own asyncio.to_thread uses it too

    @property
    def has_pending(self) -> bool:
        return bool(self._running or self._ending)

    def start_group(self, group: int, prompt: Prompt, request_ids: range) -> None:
        scheduler = self.multi_turn.scheduler
        requests = [_make_first_request(scheduler, prompt, f"{group}-{index}") for index in range(len(request_ids))]
        self._open |= {number: (request, prompt) for number, request in zip(request_ids, requests, strict=True)}

        async def start() -> tuple[Prompt, list[Transcript]]:
            await call_method(scheduler.on_trajectory_start, requests)
            return _start_transcripts(self.multi_turn, prompt, requests, self.context.options.stop_ids)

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
        timeout = 0.0
        if wait and self.has_pending and not self._finished:
            timeout = min(next(iter(self._deadlines.values()), now + _LONGEST_POLL) - now, _LONGEST_POLL)
        with suppress(Empty):
            while True:
                number, action = self._posted.get(timeout=max(timeout, 0))
                timeout = 0
                if number is None:
                    action()
                elif number in self._running:
                    self._deadlines.pop(number, None)
                    action()
        while self._deadlines and self._deadlines[earliest := next(iter(self._deadlines))] <= now:
            self._time_out(earliest)
        result, self._requests, self._finished = (self._requests, self._finished), [], []
        return result

    def close(self) -> None:
        """Cancel the episodes that are left after an error or a stop request, and end each with the scheduler."""
        self._closed.set_result(None)
        wait([running.task for number, running in self._running.items() if number not in self._episodes], _START_GRACE)
        for running in self._running.values():
            running.task.cancel()
        if self._has_end_hook:
            self._ending |= {number: in_new_thread(partial(self._end, *left)) for number, left in self._open.items()}
        if unfinished := wait(self._ending.values(), _CLOSE_GRACE).not_done:
            self.multi_turn.warn_once(
                "unclosed",
                f"is still closing {len(unfinished)} episodes after {_CLOSE_GRACE:g} seconds, and is not waited for.",
            )

    @property
    def _has_end_hook(self) -> bool:
        return type(self.multi_turn.scheduler).on_trajectory_end is not MultiTurnScheduler.on_trajectory_end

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
        try:
            limit = partial(_sequence_limit, self.multi_turn, running.row, turn_tokens=self.context.options.max_tokens)
            limits = [limit(len(prompt.ids) + len(each.past)) - len(prompt.ids) for each in transcripts]
        except SchedulerError as error:
            self._fail(first, error)
        self._first_requests[running.request_ids] = []
        for index, number in enumerate(running.request_ids):
            episode = Episode(
                number, (group, index), prompt, limits[index], self.context, transcripts[index], self._sample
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
        prompt, (request, row) = self._episodes.pop(number).prompt, self._open[number]
        if isinstance(request, ToolRequest):
            completion = self.multi_turn.scheduler.with_tool_use(request, completion)
        del self._open[number]
        if not self._has_end_hook:
            self._finished.append((number, prompt, completion))
            return

        def deliver() -> None:
            self._ending.pop(number).result()
            self._finished.append((number, prompt, completion))

        self._ending[number] = in_new_thread(partial(self._end, request, row))
        self._ending[number].add_done_callback(lambda _: self._posted.put((None, deliver)))

    def _end(self, request: RolloutInferRequest, row: Prompt) -> None:
        """Take an environment's reward, and call `on_trajectory_end`.

        This runs on its own thread and not on the event loop, which the episode's last call may have blocked.
        """
        timeout = self.multi_turn.settings.tool_timeout
        if isinstance(request, ToolRequest) and not self._closed.done():
            wait([in_new_thread(request.opened.score), self._closed], timeout + 2 * GRACE, FIRST_COMPLETED)
        closing = in_new_thread(partial(call_and_wait, self.multi_turn.scheduler.on_trajectory_end, request))
        episode = f"an episode of {describe_row(row)}, which may stay open."
        if not wait([closing], timeout + 2 * GRACE).done:
            self.multi_turn.warn_once("closes late", f"took over --tool_timeout {timeout:g} seconds to close {episode}")
        elif error := closing.exception():
            self.multi_turn.warn_once("closes badly", f"failed to close {episode}\n{user_traceback(error)}")

    def _time_out(self, number: int) -> None:
        del self._deadlines[number]
        running = self._running[number]
        late = f"took over --tool_timeout {self.multi_turn.settings.tool_timeout:g} seconds"
        if running.episode is None:
            self._fail(number, SchedulerError(f"{late} to start an episode. Fix it, or raise that limit."))
        effect = "Such an episode ends there, is scored as it is, and counts in episodes/timeout_ratio."
        self.multi_turn.warn_once("late", f"{late} on {describe_row(running.row)}. {effect}")
        self._finish(number, running.episode.completion(timed_out=True))

    def _fail(self, number: int, error: BaseException) -> NoReturn:
        where = describe_row(self._running[number].row)
        raise scheduler_failure(self.multi_turn.settings.subject, where, error) from error
