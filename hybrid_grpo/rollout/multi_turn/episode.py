"""One episode, as a coroutine that awaits the sampler and a scheduler's methods in turn."""

import asyncio
import inspect
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import chain, count, dropwhile
from typing import Any

from hybrid_grpo.data.tools import calls_in
from hybrid_grpo.errors import UserError
from hybrid_grpo.plugins import swift as swift
from hybrid_grpo.records import Completion, Prompt, Routes, Trajectory, continued, derive_seed
from hybrid_grpo.rollout.base import Request, Response
from hybrid_grpo.rollout.driver import SamplingContext
from hybrid_grpo.rollout.multi_turn.scheduler import (
    SchedulerError,
    Tokens,
    as_json,
    checked_mask,
    common_length,
    dict_of,
    messages_of,
    replacement_in,
)
from hybrid_grpo.rollout.multi_turn.transcript import Transcript

_OURS = ("hybrid_grpo.", "asyncio", "concurrent.")


def explained(name: str, where: str, error: BaseException) -> UserError:
    if isinstance(error, SchedulerError | UserError):
        return UserError(f"{where}: the scheduler {name} {'failed: ' * isinstance(error, UserError)}{error}")
    frames = list(traceback.walk_tb(error.__traceback__))
    # From the plugin's code on, if it has any.
    own = list(dropwhile(lambda each: each[0].f_globals.get("__name__", "").startswith(_OURS), frames)) or frames
    lines = traceback.StackSummary.extract(iter(own)).format() + traceback.format_exception_only(error)
    return UserError(f"The scheduler {name} raised an exception on {where}:\n{''.join(lines).rstrip()}")


_CURRENT: ContextVar["Episode"] = ContextVar("episode")


class Engine:
    """A scheduler's `infer_engine`: to each call, the episode that makes it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_CURRENT.get(None), name)


class _LengthLimit(BaseException):
    """Not an Exception, which a scheduler's own loop may catch."""


async def call(method: Callable[..., Any], *args: Any) -> Any:
    """A plain method runs in a thread, so that others go on meanwhile."""
    result = method(*args) if inspect.iscoroutinefunction(method) else await asyncio.to_thread(method, *args)
    return await result if inspect.isawaitable(result) else result


@dataclass
class Episode:
    number: int
    position: tuple[int, int]  # the group, and the index in it
    prompt: Prompt
    max_tokens: int  # after this prompt
    draw: SamplingContext
    transcript: Transcript
    sample: Callable[[Request], Awaitable[Response]]

    def __post_init__(self) -> None:
        self.rules, self.tokenizer = self.transcript.rules, self.draw.tokenizer
        self._turns, self._asked = 0, self.transcript
        self._infos: dict[str, Any] = {}
        self._replacement: Tokens | None = None
        self._routes: Routes | None = None

    async def play(self, request: swift.RolloutInferRequest) -> Completion:
        _CURRENT.set(self)
        options = self.draw.options
        config = swift.RequestConfig(options.max_tokens, options.temperature, options.top_p, options.top_k)
        try:
            output = await call(self.rules.scheduler.run, request, config)
        except _LengthLimit:
            return replace(self.completion(), finish_reason="length")
        if isinstance(output, list) and len(output) == 1:
            (output,) = output
        if not isinstance(output, swift.RolloutOutput) or not self._turns:
            raise SchedulerError(
                f"returned {output!r:.60} from run. Return one RolloutOutput, after at least one turn."
            )
        self._note(output.rollout_infos)
        self._mask_as(output)
        if output.messages:
            self.transcript = replace(self.transcript, messages=messages_of(output))
        return self.completion()

    async def take_turns(self, request: swift.RolloutInferRequest, config: swift.RequestConfig) -> swift.RolloutOutput:
        scheduler = self.rules.scheduler
        for turn in count(1):
            response = await self.infer_async(request, config)
            (choice,), request.messages = response.choices, messages_of(self.transcript)
            ended = dict_of(await call(scheduler.on_turn_end, request, choice, turn), "the result of on_turn_end")
            self._note(ended.get("rollout_infos"))
            done = ended["done"] if "done" in ended else await call(scheduler.check_finished, request, choice, turn)
            if done or turn in (self.rules.settings.max_turns, scheduler.max_turns):
                break
            result = await call(scheduler.step, request, choice, turn)
            if not isinstance(result, dict) or "infer_request" not in result:
                raise SchedulerError(f'returned {result!r:.60} from step. Return {{"infer_request": request}}.')
            self._note(result.get("rollout_infos"))
            request, self._replacement = result["infer_request"], replacement_in(result, self.transcript.turn)
        return swift.RolloutOutput(response, request.messages)

    async def infer_async(
        self, request: Any, request_config: swift.RequestConfig | None = None, **others: Any
    ) -> swift.ChatCompletionResponse:
        """The model's next turn. The transcript changes only once that has been sampled."""
        options, config = self.draw.options, request_config or swift.RequestConfig()
        for name, own in {"temperature": options.temperature, "top_p": options.top_p, "top_k": options.top_k}.items():
            if getattr(config, name) not in (None, own):
                raise SchedulerError(f"changed the {name} of a turn. Leave that to --{name}; it may lower max_tokens.")
        transcript = self._ready(request) if self._turns else self.transcript
        room = self.max_tokens - len(transcript.past)
        if room < 1 or self._turns == self.rules.settings.max_turns:
            raise _LengthLimit
        ids = self.prompt.ids + transcript.past.ids
        if not 0 <= min(ids) <= max(ids) < self.rules.vocab:
            raise SchedulerError(f"added a token that is not among the model's {self.rules.vocab}. Leave it out.")
        # The first turn's is that of a completion without a scheduler.
        seed = derive_seed(self.draw.seed, *self.position, *([self._turns + 1] if self._turns else []))
        options = replace(options, max_tokens=min(room, options.max_tokens, max(config.max_tokens or room, 1)))
        self._asked = transcript
        return swift.ChatCompletionResponse([self._choice(await self.sample(Request(self.number, ids, seed, options)))])

    def record(self, response: Response) -> None:
        """From the thread that samples, before the coroutine goes on: a plugin may have blocked the event loop."""
        if response.routes is not None:
            before, read = self.transcript.tokens.ids[:-1], self._asked.past.ids + response.ids[:-1]
            kept = len(self.prompt.ids) + common_length(before, self._asked.past.ids)
            self._routes = continued(self._routes, response.routes, self.prompt.ids + read, kept)
        self.transcript, self._turns = self._asked.answered(response), self._turns + 1

    def completion(self, timed_out: bool = False) -> Completion:
        """Of the turns so far. Another thread may ask, while a scheduler hangs."""
        transcript, infos = self.transcript, self._infos | {"num_turns": self._turns}
        tokens, messages = transcript.tokens, transcript.messages
        text = next((each["content"] for each in reversed(messages) if each["role"] == "assistant"), "")
        trajectory = Trajectory(tuple(messages), transcript.spans, infos | ({"timed_out": True} if timed_out else {}))
        reason, version = transcript.finish_reason, self.draw.policy_version
        return Completion(tokens.ids, tokens.logprobs, reason, text, version, tokens.mask, trajectory, self._routes)

    def _ready(self, request: Any) -> Transcript:
        messages, replacement, self._replacement = messages_of(request), self._replacement, None
        if replacement is None and self.transcript.rewrites(messages):
            self.rules.say_once(
                "rewrites",
                f"edited a message of the model's and added others, on {self.transcript.where}. Rewards get the edit, "
                "but the model keeps what it sampled. To change that too, return response_token_ids from step.",
            )
        return self.transcript.continued(messages, replacement)

    def _choice(self, response: Response) -> swift.ChatCompletionResponseChoice:
        text = self.transcript.said
        calls = [
            swift.ToolCall(swift.Function(*found), f"call-{self.number}-{self._turns}-{index}")
            for index, found in enumerate(calls_in(text) if self.rules.template.is_hermes else ())
        ]
        logprobs = {"content": [{"logprob": value} for value in response.logprobs]}
        message = swift.ChatMessage(text, calls or None)
        return swift.ChatCompletionResponseChoice(message, response.finish_reason, list(response.ids), logprobs)

    def _note(self, infos: Any) -> None:
        self._infos = self._infos | as_json(dict(dict_of(infos, "rollout_infos")))

    def _mask_as(self, output: swift.RolloutOutput) -> None:
        """A loop of the scheduler's own may take the loss off some of the model's tokens."""
        if all(mask := list(chain(*output.response_loss_mask))):
            return
        tokens, places = self.transcript.tokens, [at for span in self.transcript.spans for at in range(*span)]
        if (ids := list(chain(*output.response_token_ids))) != [tokens.ids[at] for at in places]:
            raise SchedulerError(
                "returned a mask from run for other response_token_ids than the model's. Give those of each turn."
            )
        dropped = {at for at, kept in zip(places, checked_mask(mask, ids), strict=True) if not kept}
        masked = replace(tokens, mask=tuple(kept and at not in dropped for at, kept in enumerate(tokens.mask)))
        self.transcript = replace(self.transcript, past=masked, turn=Tokens())
