"""The interface of a rollout engine, the checks that all engines share, and the choice of engine."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import torch
import torch.distributed as dist
from transformers import PreTrainedTokenizerBase

from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.distributed.world import COLLECTIVE_TIMEOUT, NO_TIMEOUT, World
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.records import FinishReason, Routes
from hybrid_grpo.resharding.layout import Weights

_COUNTERS = count()  # per process, since the store outlives a sampler

# The two kinds of memory that sleep can release. These are also vLLM's tags for them.
WEIGHTS = "weights"
CACHE = "kv_cache"


@dataclass(frozen=True)
class Replica:
    """The ranks that form one sampler.

    Each rank runs its own copy of vLLM's scheduler, so a leader decides what all of them submit, and when.
    """

    index: int
    count: int
    is_leader: bool  # the leader also runs the rewards
    group: dist.ProcessGroup | None  # None for a replica of one rank
    capacity: int | None = None  # requests that it runs at once; None if there is no limit
    store: dist.Store | None = None
    is_remote: bool = False  # whether a server runs the engine, so that `Sampler.step` only collects responses

    @classmethod
    def form(cls, world: World, size: int, capacity: int | None = None) -> "Replica":
        """Group consecutive ranks into replicas of `size`, and return this rank's. All ranks call this together."""
        group = None
        if size > 1:
            group, _ = dist.new_subgroups(size, backend="gloo", timeout=COLLECTIVE_TIMEOUT, group_desc=NO_TIMEOUT)
        store = world.control.get_group_store() if capacity and world.control else None
        return cls(world.rank // size, world.size // size, world.rank % size == 0, group, capacity, store)

    def from_leader[T](self, value: T) -> T:
        """Broadcast the leader's value to every rank of the replica. Call this between engine steps."""
        box = [value]
        if self.group is not None:
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def new_counter(self) -> Callable[[], int]:
        """Return a function that draws the next of 0, 1, 2... from a counter which all leaders share.

        Every leader must call this, but not at the same time. Drawing never waits for another rank.
        """
        store, key = self.store, f"counters/{next(_COUNTERS)}"
        assert store is not None
        return lambda: store.add(key, 1) - 1


@dataclass(frozen=True)
class SamplingOptions:
    max_tokens: int
    temperature: float  # 0 is greedy, with log-probabilities at temperature 1
    top_p: float  # 1 is off
    top_k: int  # 0 is off
    stop_ids: tuple[int, ...]
    stop_words: tuple[str, ...] = ()  # these need `Sampler.use_tokenizer`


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
    preemptions: int | None = 0  # times that it lost its KV cache for lack of memory; None if the sampler can't tell
    routes: Routes | None = None  # with --router_replay


class Sampler(Protocol):
    """A rollout engine. The ranks of a replica each run vLLM's scheduler, so they must make the same calls in order."""

    replica: Replica
    policy_version: int

    def submit(self, requests: Sequence[Request]) -> None: ...

    def step(self) -> list[Response]:
        """Run the engine once, and return the requests that finished."""

    def use_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Give the sampler the tokenizer with which it finds stop words."""

    def pause(self) -> list[Response]:
        """End all requests in flight, and return the tokens that each has so far.

        An unfinished request's `finish_reason` is "length", though it has fewer tokens than it asked for, or none.
        """

    def abort(self) -> None:
        """Drop all requests in flight."""


class LocalSampler(Sampler, Protocol):
    """A sampler that runs in the trainer's processes."""

    weights: Weights
    unshared: set[str]  # the local names of the weights that are not the trainer's own memory
    adapters: Weights | None  # LoRA's unscaled factors. All of them are written before each `weights_changed`

    def sleep(self) -> None:
        """Release memory for the trainer, with nothing in flight. A sampler starts awake."""

    def wake_weights(self) -> bool:
        """Make `weights` and `adapters` writable. True if sleep dropped values, so that all must be written again."""

    def weights_changed(self, policy_version: int) -> None:
        """Discard everything cached from the old weights.

        Call this after any weight changes, with nothing in flight.
        """

    def wake_cache(self) -> None:
        """Restore the KV cache, after `wake_weights`. The sampler is then ready for requests."""

    def close(self) -> None:
        """Shut down. Call this last, because it may destroy the process groups."""


def check_idle(in_flight: int, action: str) -> None:
    if in_flight:
        raise RuntimeError(f"The sampler can't {action} with {in_flight} requests in flight.")


def check_shared(trainers: Mapping[str, torch.Tensor], samplers: Mapping[str, torch.Tensor]) -> None:
    """Check that the trainer and the sampler use the same memory.

    Rebinding a parameter's `data` on either side would make two copies, and the sampler's would silently go stale.
    """
    if apart := [name for name, tensor in samplers.items() if tensor.data_ptr() != trainers[name].data_ptr()]:
        raise RuntimeError(
            f"The trainer and the sampler hold {apart[0]} at different addresses ({len(apart)} tensors in all). "
            "Shared weights must never move."
        )


def check_finite(response: Response) -> Response:
    """Return the response, or raise if a log-probability is not finite.

    The token ids can't show this, since an argmax over NaN still gives a token.
    """
    if not all(map(math.isfinite, response.logprobs)):
        raise RuntimeError(
            f"Request {response.request_id} has a log-probability that is not finite: "
            "the sampler's weights have diverged, or some were never written."
        )
    return response


class SleepState:
    """Enforces the order of a sampler's sleep and wake calls.

    It does so even if sleep releases nothing, so that a wrong order shows in every configuration.
    """

    def __init__(self) -> None:
        self._asleep: set[str] = set()
        self._dropped = False

    def sleep(self, *, drops_weights: bool = False) -> None:
        self._asleep, self._dropped = {WEIGHTS, CACHE}, drops_weights

    def wake_weights(self) -> bool:
        """Mark the weights as awake, and return whether their values were lost."""
        lost = self._dropped and WEIGHTS in self._asleep
        self._asleep.discard(WEIGHTS)
        return lost

    def weights_changed(self) -> None:
        self._require_weights()
        self._dropped = False

    def wake_cache(self) -> None:
        self.require_written()
        self._asleep.clear()

    def require_written(self) -> None:
        self._require_weights()
        if self._dropped:  # on a GPU they may now be zeros, which would sample without any error
            raise RuntimeError("Sleep dropped the sampler's weights. Write them and call weights_changed() first.")

    def check_awake(self) -> None:
        if self._asleep:
            raise RuntimeError("The sampler is asleep. Call wake_weights() and wake_cache() first.")

    def _require_weights(self) -> None:
        if WEIGHTS in self._asleep:
            raise RuntimeError("The sampler's weights are asleep. Call wake_weights() first.")


def sampler_class(settings: SamplerSettings) -> type:
    """Import and return the class of the sampler that the settings ask for. The import can be slow."""
    if settings.uses_server:
        from hybrid_grpo.rollout.server.client import ServerSampler

        return ServerSampler
    if not settings.use_vllm:
        from hybrid_grpo.rollout.hf_engine import TransformersSampler

        return TransformersSampler
    from hybrid_grpo.rollout.vllm.engine import VllmSampler

    return VllmSampler


def adopt_engine_stream(settings: SamplerSettings, device: torch.device) -> None:
    """Switch to vLLM's CUDA stream if vLLM is used. Call this before any weights load."""
    if settings.use_vllm:
        from hybrid_grpo.rollout.vllm.args import adopt_stream

        adopt_stream(device)


def start_sampler(
    source: ModelSource,
    dtype: torch.dtype,
    world: World,
    settings: SamplerSettings,
    *,
    lora: Lora | None,
    shared: Weights | None = None,
    sleep_level: int = 0,
) -> LocalSampler:
    """Start a colocated sampler. All ranks call this together, with resolved settings."""
    engine = sampler_class(settings)
    if not settings.use_vllm:
        return engine(source, dtype, world, shared=shared, lora=lora)
    assert settings.vllm_max_model_len
    sizes = settings.vllm_max_model_len, settings.kv_cache_bytes
    return engine(source, dtype, world, settings, *sizes, shared=shared, lora=lora, sleep_level=sleep_level)
