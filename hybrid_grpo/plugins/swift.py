"""The names that ms-swift's plugins import, for rewards and for multi-turn schedulers."""

import logging
import sys
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any


@dataclass
class RolloutInferRequest:
    messages: list[dict[str, Any]]
    tools: Any = None
    data_dict: dict[str, Any] = field(default_factory=dict)  # the row's other columns
    uuid: str | None = None  # what rewards get as request_id


@dataclass
class RequestConfig:
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    n: int = 1


@dataclass
class Function:
    name: str
    arguments: str  # JSON, if the model wrote that


@dataclass
class ToolCall:
    function: Function
    id: str
    type: str = "function"


@dataclass
class ChatMessage:
    content: str
    tool_calls: list[ToolCall] | None = None
    role: str = "assistant"


@dataclass
class ChatCompletionResponseChoice:
    message: ChatMessage
    finish_reason: str
    token_ids: list[int]
    logprobs: dict[str, list[dict[str, float]]]
    index: int = 0


@dataclass
class ChatCompletionResponse:
    choices: list[ChatCompletionResponseChoice]


@dataclass
class RolloutOutput:
    response: ChatCompletionResponse | None = None
    messages: list[dict[str, Any]] | None = None
    response_token_ids: list[list[int]] = field(default_factory=list)  # a list for each of the assistant's messages
    response_loss_mask: list[list[int]] = field(default_factory=list)
    rollout_infos: dict[str, Any] = field(default_factory=dict)
    rollout_logprobs: list[list[float]] = field(default_factory=list)  # not read: the sampler's own are kept


class MultiTurnScheduler:
    """The base class of schedulers. One instance serves many episodes concurrently, and any method may be async."""

    infer_engine: Any = None

    def __init__(
        self,
        infer_engine: Any = None,
        max_turns: int | None = None,
        *args: Any,
        tokenizer: Any = None,
        template: Any = None,
        **others: Any,
    ) -> None:
        self.infer_engine, self.max_turns, self.tokenizer, self.template = infer_engine, max_turns, tokenizer, template

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        """Prepare the requests of one group. This may edit their messages and tools."""

    async def on_turn_end(
        self, infer_request: RolloutInferRequest, response_choice: ChatCompletionResponseChoice, current_turn: int
    ) -> dict[str, Any]:
        """Optionally return `rollout_infos`, and `done`, which replaces the call of `check_finished`."""
        return {}

    def check_finished(
        self, infer_request: RolloutInferRequest, response_choice: ChatCompletionResponseChoice, current_turn: int
    ) -> bool:
        """Return whether the episode ends after this turn."""
        return response_choice.finish_reason == "length" or bool(self.max_turns and current_turn >= self.max_turns)

    def step(
        self, infer_request: RolloutInferRequest, response_choice: ChatCompletionResponseChoice, current_turn: int
    ) -> dict[str, Any]:
        """Add the environment's reply to the request, and return `{"infer_request": infer_request}`."""
        raise NotImplementedError(f"{type(self).__name__} has no step method, and its episode goes on.")

    def on_trajectory_end(self, infer_request: RolloutInferRequest) -> None:
        """Release what `on_trajectory_start` opened for this request. It is called however the episode has ended."""

    async def run(self, infer_request: RolloutInferRequest, request_config: RequestConfig, **others: Any) -> Any:
        """Loop over the methods above. An override samples its turns with `self.infer_engine.infer_async`."""
        return await self.infer_engine.take_turns(infer_request, request_config)

    @staticmethod
    def _extract_logprobs_from_choice(response_choice: ChatCompletionResponseChoice) -> list[float]:
        """Return the turn's log-probabilities. Schedulers that are copied from ms-swift call this."""
        return [entry["logprob"] for entry in response_choice.logprobs["content"]]


orms: dict[str, Any] = {}
multi_turns: dict[str, Any] = {}


class ORM:
    """The base class of ms-swift's rewards (outcome reward models)."""

    def __init__(self, args: Any = None, **others: Any) -> None:
        self.args = args


def _get_logger(*args: Any, **kwargs: Any) -> logging.Logger:
    return logging.getLogger("swift")


_REWARDS = {"ORM": ORM, "AsyncORM": ORM, "orms": orms}
_SCHEDULERS = {"MultiTurnScheduler": MultiTurnScheduler, "multi_turns": multi_turns}
_PROTOCOL = {
    "RolloutInferRequest": RolloutInferRequest,
    "RolloutOutput": RolloutOutput,
    "RequestConfig": RequestConfig,
    "ChatCompletionResponse": ChatCompletionResponse,
    "ChatCompletionResponseChoice": ChatCompletionResponseChoice,
}
_MODULES: dict[str, dict[str, Any]] = {
    "swift": {},
    "swift.infer_engine": _PROTOCOL,
    "swift.infer_engine.protocol": _PROTOCOL,
    "swift.plugin": _REWARDS | _SCHEDULERS,
    "swift.plugin.multi_turn": _SCHEDULERS,
    "swift.plugin.orm": _REWARDS,
    "swift.rewards": _REWARDS,
    "swift.rewards.orm": _REWARDS,
    "swift.rollout": _SCHEDULERS,
    "swift.rollout.multi_turn": _SCHEDULERS,
    "swift.utils": {"get_logger": _get_logger},
}


def install() -> None:
    """Register the stand-in `swift` modules, even if ms-swift is installed: each version has only some of them."""
    for name, members in _MODULES.items():
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
