"""A sampler that needs only transformers. Every rank holds the full model, and batches its requests continuously."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from transformers import PreTrainedTokenizerBase

from hybrid_grpo.distributed.world import World
from hybrid_grpo.models.blocks import EMBEDDING, HEAD
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.spec import ModelSpec, TensorTable
from hybrid_grpo.resharding.initial_weights import read_constants
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import transformers_layout
from hybrid_grpo.rollout.base import (
    Replica,
    Request,
    Response,
    SleepState,
    check_finite,
    check_idle,
    check_shared,
)
from hybrid_grpo.rollout.hf_decoder import KVCache, add_lora_hooks, build_decoder
from hybrid_grpo.rollout.sampling import apply_top_k_top_p, sample_tokens
from hybrid_grpo.rollout.text import completes_stop_word


@dataclass
class _Sequence:
    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def last_position(self) -> int:
        return len(self.request.prompt_ids) + len(self.ids) - 1

    @property
    def seed(self) -> int | None:
        return self.request.seed if self.request.options.temperature else None

    def response(self, tokenizer: PreTrainedTokenizerBase | None) -> Response | None:
        """Return the response if the sequence has finished, and otherwise None."""
        options = self.request.options
        stopped = self.ids[-1] in options.stop_ids
        if options.stop_words and not stopped:
            stopped = completes_stop_word(tokenizer, self.ids, options.stop_words)
        if not stopped and len(self.ids) < options.max_tokens:
            return None
        return Response(self.request.id, tuple(self.ids), tuple(self.logprobs), "stop" if stopped else "length")


class TransformersSampler:
    """Each step samples one token for every request in flight. Unshared weights are NaN until the first sync."""

    def __init__(
        self,
        source: ModelSource,
        dtype: torch.dtype,
        world: World,
        *,
        shared: Weights | None = None,
        lora: Lora | None = None,
    ) -> None:
        """Build the model. With `shared`, use the weights of a trainer that holds the full model on every rank."""
        tensors = _views_of_trainer(shared, source.spec) if shared else _allocate_nan(source.spec, dtype, world)
        self.replica = Replica.form(world, size=1)
        self.weights = _replicated_weights(source.spec, tensors, world)
        self.unshared = set[str]() if shared else set(tensors)
        self.adapters: Weights | None = None
        self.policy_version = 0
        self._device, self._shared, self._sleep_state = world.device, shared, SleepState()
        self._spec, self._decoder = source.spec, build_decoder(tensors | read_constants(source, world.device), source)
        if lora:
            self.adapters = _replicated_weights(lora, _allocate_nan(lora, dtype, world), world)
            add_lora_hooks(self._decoder, lora, self.adapters.tensors)
        self._head = tensors[EMBEDDING if source.spec.tied else HEAD]
        self._waiting: list[Request] = []
        self._running: list[_Sequence] = []
        self._cache: KVCache | None = None  # one row per running sequence
        self._tokenizer: PreTrainedTokenizerBase | None = None

    def use_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def submit(self, requests: Sequence[Request]) -> None:
        self._sleep_state.check_awake()
        self._waiting += requests

    @torch.inference_mode()
    def step(self) -> list[Response]:
        self._sleep_state.check_awake()
        if not self._running and not self._waiting:
            return []
        parts: list[tuple[KVCache, torch.Tensor]] = []
        if self._cache is not None:
            tokens = torch.tensor([sequence.ids[-1] for sequence in self._running], device=self._device)
            parts.append((self._cache, self._cache.extend(self._decoder, tokens)))
        prompts = [request.prompt_ids for request in self._waiting]
        # One prompt at a time needs no padding or mask, and bounds the activations.
        prefilled = {
            prompt: KVCache.prefill(self._decoder, torch.tensor(prompt, device=self._device))
            for prompt in dict.fromkeys(prompts)
        }
        parts += [prefilled[prompt] for prompt in prompts]
        self._running += [_Sequence(request) for request in self._waiting]
        self._waiting = []
        self._sample(torch.cat([hidden for _, hidden in parts]))
        return self._remove_finished(KVCache.concatenate([batch for batch, _ in parts]))

    def sleep(self) -> None:
        check_idle(len(self._waiting) + len(self._running), "sleep")  # no cache outlives its request
        self._sleep_state.sleep()

    def wake_weights(self) -> bool:
        return self._sleep_state.wake_weights()

    def weights_changed(self, policy_version: int) -> None:
        check_idle(len(self._waiting) + len(self._running), "change its weights")
        self._sleep_state.weights_changed()
        if self._shared:
            check_shared(_views_of_trainer(self._shared, self._spec), self.weights.tensors)
        self.policy_version = policy_version

    def wake_cache(self) -> None:
        self._sleep_state.wake_cache()

    def pause(self) -> list[Response]:
        sequences = [*self._running, *map(_Sequence, self._waiting)]
        self.abort()
        responses = (Response(each.request.id, tuple(each.ids), tuple(each.logprobs), "length") for each in sequences)
        return list(map(check_finite, responses))

    def abort(self) -> None:
        self._waiting, self._running, self._cache = [], [], None

    def close(self) -> None:
        self.abort()

    def _sample(self, hidden: torch.Tensor) -> None:
        options = [sequence.request.options for sequence in self._running]
        logits = _float32_logits(hidden, self._head)
        logprobs = logits.div_(logits.new_tensor([[option.temperature or 1] for option in options])).log_softmax(-1)
        tokens = sample_tokens(
            apply_top_k_top_p(logprobs, [option.top_k for option in options], [option.top_p for option in options]),
            [sequence.seed for sequence in self._running],
            [sequence.last_position for sequence in self._running],
        )
        chosen = logprobs.gather(-1, tokens[:, None])[:, 0]
        for sequence, token, logprob in zip(self._running, tokens.tolist(), chosen.tolist(), strict=True):
            sequence.ids.append(token)
            sequence.logprobs.append(logprob)

    def _remove_finished(self, batch: KVCache) -> list[Response]:
        responses = [sequence.response(self._tokenizer) for sequence in self._running]
        rows = [row for row, response in enumerate(responses) if response is None]
        if 0 < len(rows) < len(responses):
            batch.keep(rows, self._device)
        self._running = [self._running[row] for row in rows]
        self._cache = batch if rows else None
        return [check_finite(response) for response in responses if response is not None]


def _replicated_weights(table: TensorTable, tensors: Mapping[str, torch.Tensor], world: World) -> Weights:
    return Weights(transformers_layout(table, world.size), world.rank, tensors)


def _allocate_nan(table: TensorTable, dtype: torch.dtype, world: World) -> dict[str, torch.Tensor]:
    shapes = transformers_layout(table, 1).local_shapes[0]
    dtypes = {name: tensor.dtype or dtype for tensor in table.tensors for name in (tensor.name, tensor.fused_name)}
    return {
        name: torch.full(shape, torch.nan, dtype=dtypes[name], device=world.device) for name, shape in shapes.items()
    }


def _views_of_trainer(trainer: Weights, spec: ModelSpec) -> dict[str, torch.Tensor]:
    """Return views of the trainer's weights under transformers' names, detached from autograd.

    They are row ranges of the trainer's fused and padded tensors, or entire stacks of experts.
    """
    shards = {
        tensor.name: trainer.layout.shard_of(tensor.name, trainer.rank)
        for tensor in spec.tensors
        if tensor.expert is None
    }
    rows = {
        name: trainer.tensors[shard.local_name].data[shard.locate(shard.box).index] for name, shard in shards.items()
    }
    return rows | {
        tensor.fused_name: trainer.tensors[tensor.fused_name].data for tensor in spec.tensors if tensor.expert == 0
    }


def _float32_logits(hidden: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    """Compute the logits in float32, as the trainer does. bfloat16 would round a logit of 20 by up to 0.06."""
    if head.is_cuda and head.dtype != torch.float32:
        return torch.mm(hidden, head.T, out_dtype=torch.float32)
    return (head.float() @ hidden.float().T).T.contiguous()  # for a few rows, a CPU is up to twice as fast this way
