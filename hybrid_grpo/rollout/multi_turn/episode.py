"""One episode: a coroutine that alternates between the sampler and the methods of the user's scheduler."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

from hybrid_grpo.data.tool_calls import calls_in
from hybrid_grpo.errors import UserError
from hybrid_grpo.plugins import swift
from hybrid_grpo.records import Completion, Prompt, Routes, Trajectory, derive_seed, merge_routes
from hybrid_grpo.rollout.base import Request, Response
from hybrid_grpo.rollout.driver import SamplingContext
from hybrid_grpo.rollout.multi_turn.scheduler import (
    SchedulerError,
    Tokens,
    as_json,
    checked_dict,
    checked_mask,
    common_prefix_length,
    messages_of,
    replacement_tokens,
)
from hybrid_grpo.rollout.multi_turn.threads import user_traceback
from hybrid_grpo.rollout.multi_turn.transcript import Transcript

_CURRENT: ContextVar["Episode"] = ContextVar("episode")


class InferEngine:
    """A scheduler's `infer_engine`. It forwards each call to the episode in whose context the call is made."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_CURRENT.get(None), name)


class _LengthLimit(BaseException):
    """Ends an episode that is out of tokens or turns. It is not an Exception, because a scheduler may catch those."""


async def call_method(method: Callable[..., Any], *args: Any) -> Any:
    """Call a scheduler's method. A synchronous method runs in a thread, so that other episodes continue."""
    result = method(*args) if inspect.iscoroutinefunction(method) else await asyncio.to_thread(method, *args)
    return await result if inspect.isawaitable(result) else result


@dataclass
class Episode:
    """One multi-turn completion. A scheduler reaches `take_turns` and `infer_async` through its `infer_engine`."""

    number: int
    position: tuple[int, int]  # the group, and the index in it
    prompt: Prompt
    max_tokens: int  # after this prompt
    context: SamplingContext
    transcript: Transcript
    sample: Callable[[Request], Awaitable[Response]]

    def __post_init__(self) -> None:
        self.multi_turn, self.tokenizer = self.transcript.multi_turn, self.context.tokenizer
        self._turns, self._submitted = 0, self.transcript
        self._infos: dict[str, Any] = {}
        self._replacement: Tokens | None = None
        self._routes: Routes | None = None

    async def run(self, request: swift.RolloutInferRequest) -> Completion:
        """Run the scheduler until the episode ends, and return the completion."""
        _CURRENT.set(self)
        options = self.context.options
        config = swift.RequestConfig(options.max_tokens, options.temperature, options.top_p, options.top_k)
        try:
            output = await call_method(self.multi_turn.scheduler.run, request, config)
        except _LengthLimit:
            return replace(self.completion(), finish_reason="length")
        if isinstance(output, list) and len(output) == 1:
            (output,) = output
        if not isinstance(output, swift.RolloutOutput) or not self._turns:
            raise SchedulerError(
                f"returned {output!r:.60} from run. Return one RolloutOutput, after at least one turn."
            )
        self._add_infos(output.rollout_infos)
        self._apply_loss_mask(output)
        if output.messages:
            self.transcript = replace(self.transcript, messages=messages_of(output))
        return self.completion()

    async def take_turns(self, request: swift.RolloutInferRequest, config: swift.RequestConfig) -> swift.RolloutOutput:
        """Run the default loop of ms-swift's scheduler: sample, `on_turn_end`, `check_finished`, `step`."""
        scheduler = self.multi_turn.scheduler
        for turn in count(1):
            response = await self.infer_async(request, config)
            (choice,), request.messages = response.choices, messages_of(self.transcript)
            ended = checked_dict(
                await call_method(scheduler.on_turn_end, request, choice, turn), "the result of on_turn_end"
            )
            self._add_infos(ended.get("rollout_infos"))
            done = (
                ended["done"] if "done" in ended else await call_method(scheduler.check_finished, request, choice, turn)
            )
            if done or turn in (self.multi_turn.settings.max_turns, scheduler.max_turns):
                break
            result = await call_method(scheduler.step, request, choice, turn)
            if not isinstance(result, dict) or "infer_request" not in result:
                raise SchedulerError(f'returned {result!r:.60} from step. Return {{"infer_request": request}}.')
            self._add_infos(result.get("rollout_infos"))
            request, self._replacement = result["infer_request"], replacement_tokens(result, self.transcript.turn)
        return swift.RolloutOutput(response, request.messages)

    async def infer_async(
        self, request: Any, request_config: swift.RequestConfig | None = None, **others: Any
    ) -> swift.ChatCompletionResponse:
        """Sample the model's next turn. The transcript changes only once the response has arrived."""
        options, config = self.context.options, request_config or swift.RequestConfig()
        for name, own in {"temperature": options.temperature, "top_p": options.top_p, "top_k": options.top_k}.items():
            if getattr(config, name) not in (None, own):
                raise SchedulerError(f"changed the {name} of a turn. Leave that to --{name}; it may lower max_tokens.")
        transcript = self._next_transcript(request) if self._turns else self.transcript
        tokens_left = self.max_tokens - len(transcript.past)
        if tokens_left < 1 or self._turns == self.multi_turn.settings.max_turns:
            raise _LengthLimit
        ids = self.prompt.ids + transcript.past.ids
        if not 0 <= min(ids) <= max(ids) < self.multi_turn.vocab:
            raise SchedulerError(f"added a token that is not among the model's {self.multi_turn.vocab}. Remove it.")
        if self._turns:
            seed = derive_seed(self.context.seed, *self.position, self._turns + 1)
        else:  # the same seed as for a single-turn completion
            seed = derive_seed(self.context.seed, *self.position)
        options = replace(
            options, max_tokens=min(tokens_left, options.max_tokens, max(config.max_tokens or tokens_left, 1))
        )
        self._submitted = transcript
        return swift.ChatCompletionResponse(
            [self._make_choice(await self.sample(Request(self.number, ids, seed, options)))]
        )

    def record(self, response: Response) -> None:
        """Add a sampled turn to the transcript.

        The sampling thread calls this before the coroutine resumes, because a plugin may have blocked the event loop.
        """
        if response.routes is not None:
            before, read = self.transcript.tokens.ids[:-1], self._submitted.past.ids + response.ids[:-1]
            kept = len(self.prompt.ids) + common_prefix_length(before, self._submitted.past.ids)
            self._routes = merge_routes(self._routes, response.routes, self.prompt.ids + read, kept)
        self.transcript, self._turns = self._submitted.with_response(response), self._turns + 1

    def completion(self, timed_out: bool = False) -> Completion:
        """Return the completion of the turns so far. The sampling thread may call this while a scheduler hangs."""
        transcript, infos = self.transcript, self._infos | {"num_turns": self._turns}
        tokens, messages = transcript.tokens, transcript.messages
        text = next((each["content"] for each in reversed(messages) if each["role"] == "assistant"), "")
        trajectory = Trajectory(tuple(messages), transcript.spans, infos | ({"timed_out": True} if timed_out else {}))
        reason, version = transcript.finish_reason, self.context.policy_version
        return Completion(tokens.ids, tokens.logprobs, reason, text, version, tokens.mask, trajectory, self._routes)

    def _next_transcript(self, request: Any) -> Transcript:
        messages, replacement, self._replacement = messages_of(request), self._replacement, None
        if replacement is None and self.transcript.edits_closed_turn(messages):
            self.multi_turn.warn_once(
                "rewrites",
                f"edited a message of the model's and added others, on {self.transcript.where}. Rewards get the edit, "
                "but the model keeps what it sampled. To change that too, return response_token_ids from step.",
            )
        return self.transcript.with_messages(messages, replacement)

    def _make_choice(self, response: Response) -> swift.ChatCompletionResponseChoice:
        text, template = self.transcript.turn_text, self.transcript.template
        calls = []
        for index, call in enumerate(
            calls_in(text, template.call_format, template.tools) if template.shows_tools else ()
        ):
            arguments = (
                call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)
            )
            calls.append(
                swift.ToolCall(swift.Function(call.name, arguments), f"call-{self.number}-{self._turns}-{index}")
            )
        logprobs = {"content": [{"logprob": value} for value in response.logprobs]}
        message = swift.ChatMessage(text, calls or None)
        return swift.ChatCompletionResponseChoice(message, response.finish_reason, list(response.ids), logprobs)

    def _add_infos(self, infos: Any) -> None:
        self._infos = self._infos | as_json(dict(checked_dict(infos, "rollout_infos")))

    def _apply_loss_mask(self, output: swift.RolloutOutput) -> None:
        """Apply the loss mask that a scheduler's own `run` returns, which may mask some of the model's tokens."""
        mask = list(chain(*output.response_loss_mask))
        if all(mask):
            return
        tokens, positions = (
            self.transcript.tokens,
            [position for span in self.transcript.spans for position in range(*span)],
        )
        if (ids := list(chain(*output.response_token_ids))) != [tokens.ids[position] for position in positions]:
            raise SchedulerError(
                "returned a mask from run for other response_token_ids than the model's. Give those of each turn."
            )
        dropped = {position for position, kept in zip(positions, checked_mask(mask, ids), strict=True) if not kept}
        masked = replace(
            tokens, mask=tuple(kept and position not in dropped for position, kept in enumerate(tokens.mask))
        )
        self.transcript = replace(self.transcript, past=masked, turn=Tokens())


def scheduler_failure(subject: str, where: str, error: BaseException) -> UserError:
    """Build the error to show for a scheduler's failure, with a traceback that starts in the plugin's own code."""
    if isinstance(error, UserError):
        return UserError(f"{where}: the {subject} failed: {error}")
    if isinstance(error, SchedulerError):
        return UserError(f"{where}: the {subject} {error}")
    return UserError(f"The {subject} raised an exception on {where}:\n{user_traceback(error)}")
