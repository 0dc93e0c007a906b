"""What turns a prompt into requests, and their responses into completions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.records import Completion, Prompt, derive_seed
from hybrid_grpo.rollout.base import Request, Response, SamplingOptions

# A completion's number, which its requests have as their id; its group's prompt; the completion.
type Finished = tuple[int, Prompt, Completion]


@dataclass(frozen=True)
class SamplingContext:
    """What all the groups of one call have in common."""

    options: SamplingOptions
    seed: int
    tokenizer: PreTrainedTokenizerBase
    policy_version: int


class RolloutDriver(Protocol):
    """It runs on a replica's leader. Any call may raise UserError."""

    @property
    def has_pending(self) -> bool:
        """Whether requests may be still to come for the groups that it has begun."""

    def begin(self, group: int, prompt: Prompt, numbers: range) -> None: ...

    def answer(self, responses: Sequence[Response]) -> None: ...

    def take(self, wait: bool) -> tuple[list[Request], list[Finished]]:
        """What is new since the last call. With `wait` no request is in flight, and it may block."""

    def close(self) -> None: ...


class SingleTurnDriver:
    def __init__(self, draw: SamplingContext) -> None:
        self._draw = draw
        self._prompts: dict[int, Prompt] = {}
        self._requests: list[Request] = []
        self._finished: list[Finished] = []
        self.has_pending = False

    def begin(self, group: int, prompt: Prompt, numbers: range) -> None:
        for index, number in enumerate(numbers):
            self._prompts[number] = prompt
            seed = derive_seed(self._draw.seed, group, index)
            self._requests.append(Request(number, prompt.ids, seed, self._draw.options))

    def answer(self, responses: Sequence[Response]) -> None:
        for response in responses:
            number, draw = response.request_id, self._draw
            # Ids that the tokenizer lacks give no text, and a character that was cut short gives U+FFFD.
            text = draw.tokenizer.decode(response.ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            completion = Completion(response.ids, response.logprobs, response.finish_reason, text, draw.policy_version)
            self._finished.append((number, self._prompts.pop(number), replace(completion, routes=response.routes)))

    def take(self, wait: bool) -> tuple[list[Request], list[Finished]]:
        news, self._requests, self._finished = (self._requests, self._finished), [], []
        return news

    def close(self) -> None:
        pass
