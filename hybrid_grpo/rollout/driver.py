"""Rollout drivers turn prompts into requests, and responses into completions. This file has the single-turn one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.records import Completion, Prompt, derive_seed
from hybrid_grpo.rollout.base import Request, Response, SamplingOptions
from hybrid_grpo.rollout.text import completion_text

# (the completion's number, which is also the id of its requests; its group's prompt; the completion)
type FinishedCompletion = tuple[int, Prompt, Completion]


@dataclass(frozen=True)
class SamplingContext:
    """What all groups in one call of `sample_groups` have in common."""

    options: SamplingOptions
    seed: int
    tokenizer: PreTrainedTokenizerBase
    policy_version: int


class RolloutDriver(Protocol):
    """The interface of a driver. It runs on a replica's leader, and any call may raise UserError."""

    @property
    def has_pending(self) -> bool:
        """Whether the groups that have been started may still produce requests."""

    def start_group(self, group: int, prompt: Prompt, request_ids: range) -> None:
        """Start one completion of `prompt` for each of `request_ids`."""

    def add_responses(self, responses: Sequence[Response]) -> None:
        """Accept the responses that the sampler finished in its last step."""

    def poll(self, wait: bool) -> tuple[list[Request], list[FinishedCompletion]]:
        """Return the requests and completions that are new since the last call.

        `wait` means that no request is in flight, so the call may block, for up to a second.
        """

    def close(self) -> None: ...


class SingleTurnDriver:
    """Makes one request for each completion."""

    def __init__(self, context: SamplingContext) -> None:
        self._context = context
        self._prompts: dict[int, Prompt] = {}
        self._requests: list[Request] = []
        self._finished: list[FinishedCompletion] = []
        self.has_pending = False

    def start_group(self, group: int, prompt: Prompt, request_ids: range) -> None:
        for index, number in enumerate(request_ids):
            self._prompts[number] = prompt
            seed = derive_seed(self._context.seed, group, index)
            self._requests.append(Request(number, prompt.ids, seed, self._context.options))

    def add_responses(self, responses: Sequence[Response]) -> None:
        for response in responses:
            number, context = response.request_id, self._context
            text = completion_text(context.tokenizer, response.ids, context.options.stop_ids)
            completion = Completion(
                response.ids, response.logprobs, response.finish_reason, text, context.policy_version
            )
            self._finished.append((number, self._prompts.pop(number), replace(completion, routes=response.routes)))

    def poll(self, wait: bool) -> tuple[list[Request], list[FinishedCompletion]]:
        result, self._requests, self._finished = (self._requests, self._finished), [], []
        return result

    def close(self) -> None:
        pass
