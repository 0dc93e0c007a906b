"""A sampler that needs only transformers. Every rank holds the full model, and batches its requests continuously."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AutoModel, PreTrainedConfig, PreTrainedTokenizerBase

from hybrid_grpo.distributed.world import World
from hybrid_grpo.models.blocks import EMBEDDING, HEAD
from hybrid_grpo.models.lora import Lora, factor_name
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.spec import ModelSpec, TensorTable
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
from hybrid_grpo.rollout.sampling import apply_top_k_top_p, sample_tokens
from hybrid_grpo.rollout.text import completes_stop_word

ATTENTION = "hybrid_grpo"  # the `attn_implementation` that the decoder must have
CACHE_GROWTH = 64  # positions that are added when the cache is full
# Without cuDNN, which builds a new plan for every sequence length.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Keywords that transformers forwards to every attention function, and that don't affect the result.
IGNORED_KEYWORDS = ("position_ids", "use_cache")

# (layer, query, key, value, softmax scale) -> output. The tensors are [rows, heads, tokens, head_dim].
type Attend = Callable[[int, Tensor, Tensor, Tensor, float | None], Tensor]


@dataclass
class KVCache:
    """The keys and values of a batch of sequences, which can join and leave at any step.

    transformers' `DynamicCache` and `StaticCache` keep one length for all rows, and can't add a row to a running batch.
    So prompts would have to be padded and prefilled together, instead of once each. `DynamicCache` also copies itself
    entirely for every token, and `StaticCache` allocates the maximum length up front.
    """

    layers: list[Tensor]  # each [key and value, rows, kv_heads, capacity, head_dim], zero after a row's tokens
    lengths: list[int]  # the tokens of each row

    @classmethod
    def prefill(cls, decoder: nn.Module, prompt: Tensor) -> tuple["KVCache", Tensor]:
        """Run one prompt [tokens], and return its cache and its last hidden state [1, hidden]."""
        layers = []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            layers.append(torch.stack([key, value]))
            key, value = layers[layer].repeat_interleave(query.shape[1] // key.shape[1], dim=2)
            return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)

        return cls(layers, [len(prompt)]), _last_hidden(decoder, prompt[None], None, attend)

    @classmethod
    def concatenate(cls, batches: Sequence["KVCache"]) -> "KVCache":
        """Return a cache with the rows of all `batches`, in order. The same batch may be given several times."""
        if len(batches) == 1:
            return batches[0]
        lengths = [length for batch in batches for length in batch.lengths]
        by_layer = zip(*(batch.layers for batch in batches), strict=True)
        return cls([torch.cat([_resize(part, max(lengths)) for part in parts], dim=1) for parts in by_layer], lengths)

    def keep(self, rows: list[int]) -> None:
        """Keep only these rows, and drop the capacity that only the others needed."""
        self.lengths = [self.lengths[row] for row in rows]
        index, capacity = torch.tensor(rows, device=self.layers[0].device), max(self.lengths) + CACHE_GROWTH
        for layer, cache in enumerate(self.layers):
            self.layers[layer] = cache[:, :, :, :capacity].index_select(1, index)

    def extend(self, decoder: nn.Module, tokens: Tensor) -> Tensor:
        """Add one token [rows] to every row, and return its hidden state [rows, hidden]."""
        width, positions = max(self.lengths) + 1, tokens.new_tensor(self.lengths)
        rows = torch.arange(len(tokens), device=tokens.device)
        visible = torch.arange(width, device=tokens.device) <= positions.view(-1, 1, 1, 1)
        mask = None if len(set(self.lengths)) == 1 else visible

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
            if self.layers[layer].shape[3] < width:
                self.layers[layer] = _resize(self.layers[layer], width - 1 + CACHE_GROWTH)
            cache = self.layers[layer]
            cache[:, rows, :, positions] = torch.stack([key[:, :, 0], value[:, :, 0]], dim=1)
            # Query heads that share a KV head are folded into the token dimension, so the cache is read only once.
            grouped = query.reshape(*key.shape[:2], -1, key.shape[3])
            keys, values = cache[0, :, :, :width], cache[1, :, :, :width]
            output = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
            return output.reshape(query.shape)

        self.lengths = [length + 1 for length in self.lengths]
        return _last_hidden(decoder, tokens[:, None], positions[:, None], attend)


def _resize(cache: Tensor, capacity: int) -> Tensor:
    return cache if cache.shape[3] == capacity else F.pad(cache, (0, 0, 0, capacity - cache.shape[3]))


def _last_hidden(decoder: nn.Module, ids: Tensor, positions: Tensor | None, attend: Attend) -> Tensor:
    with sdpa_kernel(SDPA_BACKENDS):
        hidden = decoder(ids, position_ids=positions, use_cache=False, attend=attend).last_hidden_state
    return hidden[:, -1].clone()  # a view would keep every position alive


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    attend: Attend,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool = True,
    **options: Any,
) -> tuple[Tensor, None]:
    """Run plain causal attention, and raise if the model asks for more, such as a sliding window or a softcap.

    Relies on transformers forwarding the decoder's keywords, and building no mask for an attention it doesn't know.
    """
    unsupported = [name for name, option in options.items() if option is not None and name not in IGNORED_KEYWORDS]
    if mask is not None:
        unsupported.append("a custom mask")
    if dropout:
        unsupported.append("dropout")
    if not is_causal:
        unsupported.append("is_causal=False")
    if unsupported:
        raise NotImplementedError(
            f"The transformers sampler does not implement attention with {', '.join(unsupported)}. "
            "Use a model with plain causal attention."
        )
    return attend(module.layer_idx, query, key, value, scaling).transpose(1, 2), None


AttentionInterface.register(ATTENTION, _attention)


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
        self.adapters: Weights | None = None
        self.policy_version = 0
        self._device, self._shared, self._sleep_state = world.device, shared, SleepState()
        self._spec, self._decoder = source.spec, _build_decoder(tensors, source.config)
        if lora:
            self.adapters = _replicated_weights(lora, _allocate_nan(lora, dtype, world), world)
            _add_lora_hooks(self._decoder, lora, self.adapters.tensors)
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
            batch.keep(rows)
        self._running = [self._running[row] for row in rows]
        self._cache = batch if rows else None
        return [check_finite(response) for response in responses if response is not None]


def _replicated_weights(table: TensorTable, tensors: Mapping[str, torch.Tensor], world: World) -> Weights:
    return Weights(transformers_layout(table, world.size), world.rank, tensors)


def _allocate_nan(table: TensorTable, dtype: torch.dtype, world: World) -> dict[str, torch.Tensor]:
    shapes = transformers_layout(table, 1).local_shapes[0]
    return {name: torch.full(shape, torch.nan, dtype=dtype, device=world.device) for name, shape in shapes.items()}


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


def _add_lora_hooks(decoder: torch.nn.Module, lora: Lora, factors: Mapping[str, torch.Tensor]) -> None:
    def add_update(module: str, _: object, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        down, up = (factors[factor_name(module, factor)] for factor in "AB")
        return output.add_(F.linear(F.linear(inputs[0], down), up), alpha=lora.scale)

    for module in lora.modules:
        decoder.get_submodule(module.removeprefix("model.")).register_forward_hook(partial(add_update, module))


def _build_decoder(tensors: Mapping[str, torch.Tensor], config: PreTrainedConfig) -> torch.nn.Module:
    """Build the model without its lm_head, with `tensors` themselves as its parameters."""
    embedding = tensors[EMBEDDING]
    with torch.device("meta"):  # allocates nothing and draws no random number
        decoder = AutoModel.from_config(deepcopy(config), dtype=embedding.dtype, attn_implementation=ATTENTION)
    own = {name: tensors[f"model.{name}"].view_as(parameter) for name, parameter in decoder.named_parameters()}
    decoder.load_state_dict(own, assign=True)
    # RoPE's float32 frequencies are computed, not stored, so on meta they were lost.
    decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config).to(embedding.device)
    return decoder.requires_grad_(False).eval()


def _float32_logits(hidden: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    """Compute the logits in float32, as the trainer does. bfloat16 would round a logit of 20 by up to 0.06."""
    if head.is_cuda and head.dtype != torch.float32:
        return torch.mm(hidden, head.T, out_dtype=torch.float32)
    return (head.float() @ hidden.float().T).T.contiguous()  # for a few rows, a CPU is up to twice as fast this way
