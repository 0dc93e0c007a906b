"""The scheduler behind --environment and GRPOTrainer's tools: it runs the model's calls, with TRL's protocol."""

import asyncio
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, wait
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from hybrid_grpo.data.messages import Message
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.data.tool_calls import Call
from hybrid_grpo.plugins.environments import Environments, ToolUse, Unfinished, tool_schemas
from hybrid_grpo.plugins.swift import ChatCompletionResponseChoice, MultiTurnScheduler, RolloutInferRequest
from hybrid_grpo.records import Completion
from hybrid_grpo.rollout.multi_turn.threads import SerialThread, ThreadCall, call_and_wait, user_traceback

GRACE = 0.75  # seconds that an ended episode waits for a running call, before and after interrupting it

type Idle = list[tuple[Any, SerialThread]]  # environments that may be reused, each with its thread


class OpenEnvironment:
    """One episode's environment, from its construction to its `close`.

    All its calls run on one thread, because a SQLite connection or a browser works only on the thread that made it.
    """

    def __init__(self, factory: Callable[[], Any] | None, idle: Idle) -> None:
        self.use, self._factory, self._idle = ToolUse(reward=Unfinished()), factory, idle
        self.use.environment, self._thread = idle.pop() if idle else (None, SerialThread())
        self._lock, self._is_closed, self._is_sound = threading.Lock(), False, False
        self._last: ThreadCall | None = None

    def submit(self, function: Callable[[], Any]) -> ThreadCall:
        with self._lock:
            if self._is_closed:
                raise CancelledError
            self._last = self._thread.submit(function)
            return self._last

    def reset(self, arguments: Mapping[str, Any]) -> Any:
        """Build the environment unless it is reused, and return its first observation. Pass this to `submit`."""
        if self._factory is None:
            return None
        if self.use.environment is None:
            self.use.environment = self._factory()
        observation = call_and_wait(self.use.environment.reset, **arguments)
        self._is_sound = True
        return observation

    def score(self) -> None:
        """Store what `get_reward` returns or raises, if the environment has that method."""

        def get_reward() -> None:
            try:
                self.use.reward = call_and_wait(self.use.environment.get_reward)
            except (Exception, SystemExit) as error:
                self.use.reward = error

        if hasattr(self.use.environment, "get_reward"):
            self._end_last_call()
            self.submit(get_reward).result()

    def close(self) -> None:
        """Call the environment's `close`. As in TRL, one that has none is reset for a later episode instead."""
        with self._lock:
            self._is_closed = True
        if self._last and self._factory and self.use.environment is None:
            wait([self._last])  # an interrupted constructor would leave nothing to close
        self._end_last_call()
        environment, thread = self.use.environment, self._thread
        if hasattr(environment, "close"):
            closing = thread.submit(partial(call_and_wait, environment.close))
            thread.stop()
            closing.result()
        elif self._is_sound:
            self.use.release = partial(self._idle.append, (environment, thread))
        else:
            thread.stop()

    def _end_last_call(self) -> None:
        """Interrupt a call that is still running. If it is blocked outside Python, change to a new thread."""
        if (last := self._last) is None or wait([last], GRACE).done:
            return
        last.cancel()
        if not wait([last], GRACE).done:
            with self._lock:
                self._thread.stop()
                self._thread, self._last = SerialThread(), None
        self._is_sound = False

    def discard(self) -> None:
        """Keep the environment from being reused, since a call of it was interrupted."""
        self._is_sound = False


@dataclass
class ToolRequest(RolloutInferRequest):
    """An episode's request, with its environment. `data_dict` has the entire row."""

    opened: OpenEnvironment = field(kw_only=True)
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    calls: int = 0
    failures: int = 0


class ToolScheduler(MultiTurnScheduler):
    """Gives each episode an environment, and answers each turn that calls tools with their results."""

    template: ChatTemplate

    def __init__(self, environments: Environments, warn_once: Callable[[str, str], None], **others: Any) -> None:
        super().__init__(**others)
        self._environments, self._warn_once = environments, warn_once
        self._idle: defaultdict[str | None, Idle] = defaultdict(list)
        self._schemas: dict[type, list[dict[str, Any]]] = {}

    def make_request(self, messages: list[Message], columns: dict[str, Any], uuid: str) -> ToolRequest:
        key = self._environments.key_of(columns)
        opened = OpenEnvironment(self._environments.factories.get(key), self._idle[key])
        return ToolRequest(messages, None, columns, uuid, opened=opened)

    async def on_trajectory_start(self, requests: Sequence[Any]) -> None:
        """Reset the environments, and add their tools and first observations to the prompts."""
        resets = [
            request.opened.submit(partial(request.opened.reset, self._environments.reset_arguments(request.data_dict)))
            for request in requests
        ]
        # Shielded, so that only `close` interrupts a reset.
        observations = await asyncio.shield(asyncio.gather(*map(asyncio.wrap_future, resets)))
        for request, observation in zip(requests, observations, strict=True):
            use = request.opened.use
            if observation is not None and (text := _as_text(observation)) is None:
                raise TypeError(f"reset returned {observation!r:.60}. Return the first observation as text, or None.")
            if observation is not None:
                request.messages[-1]["content"] += text
            request.functions = self._environments.tools_of(use.environment)
            if type(use.environment) not in self._schemas:
                self._schemas[type(use.environment)] = tool_schemas(request.functions)
            request.tools, use.prompt = self._schemas[type(use.environment)], deepcopy(request.messages)

    async def check_finished(self, request: Any, choice: ChatCompletionResponseChoice, turn: int) -> bool:  # type: ignore[override]
        return choice.finish_reason == "length" or not self._read(request, choice.message.content)[1]

    async def step(self, request: Any, choice: ChatCompletionResponseChoice, turn: int) -> dict[str, Any]:  # type: ignore[override]
        for call in self._read(request, choice.message.content)[1]:
            request.calls += 1
            result = await asyncio.wrap_future(request.opened.submit(partial(self._run, request, call)))
            request.messages.append({"role": "tool", "name": call.name if call else "unknown", "content": result})
        return {"infer_request": request}

    def on_trajectory_end(self, infer_request: Any) -> None:
        infer_request.opened.close()

    def with_tool_use(self, request: ToolRequest, completion: Completion) -> Completion:
        """Return an ended episode's completion, with its counts of calls and with what TRL gives rewards."""
        assert completion.trajectory
        trajectory, use = completion.trajectory, request.opened.use
        if trajectory.infos.get("timed_out"):
            request.opened.discard()
        use.turns = [
            self._read(request, each["content"])[0] if each["role"] == "assistant" else dict(each)
            for each in trajectory.messages[len(use.prompt) :]
        ]
        infos = {**trajectory.infos, "num_tool_calls": request.calls, "num_tool_failures": request.failures}
        return replace(completion, trajectory=replace(trajectory, infos=infos, tool_use=use))

    def _read(self, request: ToolRequest, text: str) -> tuple[Message, list[Call | None]]:
        """Return a turn as a parsed message, and its calls, with None for a malformed one. Reasoning has no calls."""
        message: Message = {"role": "assistant"}
        if "</think>" in text:
            reasoning, _, text = text.partition("</think>")
            message["reasoning_content"] = reasoning.strip().removeprefix("<think>").strip()
        call_format = self.template.call_format
        content, blocks = call_format.split(text)
        calls = [call_format.parse(block, request.tools) for block in blocks]
        if parsed := [{"type": "function", "function": vars(call)} for call in calls if call]:
            message["tool_calls"] = parsed
        return message | {"content": content if all(calls) else text.strip()}, calls

    def _run(self, request: ToolRequest, call: Call | None) -> str:
        """Run a call, and return the text that the model sees. An error has the form that TRL gives it."""
        if call is None or not isinstance(call.arguments, dict):
            error = f"The tool call is malformed. Write it as: {self.template.call_format.example}"
        elif call.name not in request.functions:
            error = f"Tool {call.name} not found."
        elif not (error := _argument_error(request.functions[call.name], call.arguments)):
            try:
                result = call_and_wait(request.functions[call.name], **call.arguments)
            except (Exception, SystemExit) as raised:
                error = str(raised) or type(raised).__name__
                self._warn_once(
                    f"{call.name} {type(raised).__name__}",
                    f"raised an exception in the tool {call.name}. The model gets its message as the result, and "
                    f"tools/failure_frequency counts it.\n{user_traceback(raised)}",
                )
            else:
                return str(result) if (text := _as_text(result)) is None else text
        request.failures += 1
        return str({"error": error})


def _argument_error(function: Callable[..., Any], arguments: Mapping[str, Any]) -> str:
    """Return why a tool can't take these arguments, or "". That is the model's mistake, and needs no traceback."""
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        return f"Wrong arguments: {error}."
    return ""


def _as_text(value: Any) -> str | None:
    """Return a string, or the text of a list of content blocks. None for any other value."""
    if isinstance(value, str):
        return value
    if not (value and isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)):
        return None
    if any(part["type"] == "image" for part in value):
        raise TypeError("it returned an image, and only text models are supported. Return text.")
    return "".join(part["text"] for part in value) if all(part["type"] == "text" for part in value) else None
