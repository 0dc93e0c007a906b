"""What the trainer needs from a sampling engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from hybrid_grpo.resharding.weights import Weights
from hybrid_grpo.rollout.replica import Replica
from hybrid_grpo.runtime.records import FinishReason
from hybrid_grpo.runtime.routes import Routes


@dataclass(frozen=True)
class SamplingOptions:
    max_tokens: int
    temperature: float  # 0 is greedy, with log-probabilities at temperature 1
    top_p: float  # 1 is off
    top_k: int  # 0 is off
    stop_ids: tuple[int, ...]


@dataclass(frozen=True)
class Request:
    id: int  # unique among the requests in flight
    prompt_ids: tuple[int, ...]
    seed: int
    options: SamplingOptions


@dataclass(frozen=True)
class Response:
    request_id: int
    ids: tuple[int, ...]  # with the stop token
    logprobs: tuple[float, ...]  # at the request's temperature, over the whole vocabulary whatever top_p and top_k are
    finish_reason: FinishReason
    preemptions: int | None = 0  # times that it lost its KV cache for want of room; None if the sampler can't tell
    routes: Routes | None = None  # with --router_replay


class Sampler(Protocol):
    """The ranks of a replica each run a scheduler, so they must make the same calls in the same order."""

    replica: Replica
    policy_version: int

    def submit(self, requests: Sequence[Request]) -> None: ...

    def step(self) -> list[Response]:
        """Run the engine once, and return the requests that finished."""


class LocalSampler(Sampler, Protocol):
    """One that runs in the trainer's ranks."""

    weights: Weights
    adapters: Weights | None  # LoRA's unscaled factors. All of them are written before each `weights_changed`

    def sleep(self) -> None:
        """Release memory for the trainer, with nothing in flight. A sampler starts awake."""

    def wake_weights(self) -> bool:
        """Make `weights` and `adapters` writable. True if sleep dropped values, so that all must be written again."""

    def weights_changed(self, policy_version: int) -> None:
        """Call after any weight has changed, with nothing in flight: forgets all that the old weights computed."""

    def wake_cache(self) -> None:
        """Follows `wake_weights`, and makes the sampler ready for requests."""

    def close(self) -> None:
        """May destroy the process groups, so it comes last."""
