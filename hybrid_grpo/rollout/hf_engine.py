"""A sampler that needs only transformers: a whole model on every rank."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AutoModel, PreTrainedConfig

from hybrid_grpo.distributed.world import World
from hybrid_grpo.models.lora import Lora, factor_name
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.spec import EMBEDDING, HEAD, Architecture
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import transformers_layout
from hybrid_grpo.rollout.base import (
    Replica,
    Request,
    Response,
    SleepState,
    require_finite,
    require_idle,
    require_shared,
)
from hybrid_grpo.rollout.sampling import draw, truncated

# Keys and values for a transformers decoder, whose rows can join and leave, and the attention over them.
#
# transformers' own cache is copied whole for every token, and then again for each query head that shares a key.


ATTENTION = "hybrid_grpo"  # the `attn_implementation` that the decoder must have
GROWTH = 64  # columns that a full cache gains
# Not cuDNN, which plans anew for every length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# (layer, query, key, value) -> output, each [rows, its heads, tokens, head_dim]
type Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass
class KvBatch:
    layers: list[Tensor]  # each [key and value, rows, kv_heads, columns, head_dim], with zeros after a row's tokens
    lengths: list[int]  # the tokens of each row

    @classmethod
    def prefill(cls, decoder: nn.Module, prompt: Tensor) -> tuple["KvBatch", Tensor]:
        """A batch of one prompt [tokens], and its last hidden state [1, hidden]."""
        layers = []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            layers.append(torch.stack([key, value]))
            key, value = layers[layer].repeat_interleave(query.shape[1] // key.shape[1], dim=2)
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)

        return cls(layers, [len(prompt)]), _last_hidden(decoder, prompt[None], None, attend)

    @classmethod
    def joined(cls, batches: Sequence["KvBatch"]) -> "KvBatch":
        """The rows of all, in order. A batch may be given several times."""
        if len(batches) == 1:
            return batches[0]
        lengths = [length for batch in batches for length in batch.lengths]
        by_layer = zip(*(batch.layers for batch in batches), strict=True)
        return cls([torch.cat([_resized(part, max(lengths)) for part in parts], dim=1) for parts in by_layer], lengths)

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and the columns that only they needed."""
        self.lengths = [self.lengths[row] for row in rows]
        index, columns = torch.tensor(rows, device=self.layers[0].device), max(self.lengths) + GROWTH
        for layer, cache in enumerate(self.layers):
            self.layers[layer] = cache[:, :, :, :columns].index_select(1, index)

    def extend(self, decoder: nn.Module, tokens: Tensor) -> Tensor:
        """Add one token [rows] to every row, and return its hidden state [rows, hidden]."""
        width, positions = max(self.lengths) + 1, tokens.new_tensor(self.lengths)
        rows = torch.arange(len(tokens), device=tokens.device)
        visible = torch.arange(width, device=tokens.device) <= positions.view(-1, 1, 1, 1)
        mask = None if len(set(self.lengths)) == 1 else visible

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if self.layers[layer].shape[3] < width:
                self.layers[layer] = _resized(self.layers[layer], width - 1 + GROWTH)
            cache = self.layers[layer]
            cache[:, rows, :, positions] = torch.stack([key[:, :, 0], value[:, :, 0]], dim=1)
            # The heads that share a key stand where a sequence's queries would, so they read it once.
            grouped = query.reshape(*key.shape[:2], -1, key.shape[3])
            output = F.scaled_dot_product_attention(grouped, cache[0, :, :, :width], cache[1, :, :, :width], mask)
            return output.reshape(query.shape)

        self.lengths = [length + 1 for length in self.lengths]
        return _last_hidden(decoder, tokens[:, None], positions[:, None], attend)


def _resized(cache: Tensor, columns: int) -> Tensor:
    return cache if cache.shape[3] == columns else F.pad(cache, (0, 0, 0, columns - cache.shape[3]))


def _last_hidden(decoder: nn.Module, ids: Tensor, positions: Tensor | None, attend: Attend) -> Tensor:
    with sdpa_kernel(BACKENDS):
        hidden = decoder(ids, position_ids=positions, use_cache=False, attend=attend).last_hidden_state
    return hidden[:, -1].clone()  # a view would keep every position alive


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    """transformers makes no mask for an attention that it doesn't know, and hands on the decoder's keywords."""
    return attend(module.layer_idx, query, key, value).transpose(1, 2), None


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

    def response(self) -> Response | None:
        """None while it has further to go."""
        stopped = self.ids[-1] in self.request.options.stop_ids
        if not stopped and len(self.ids) < self.request.options.max_tokens:
            return None
        return Response(self.request.id, tuple(self.ids), tuple(self.logprobs), "stop" if stopped else "length")


class TransformersSampler:
    """Each step gives every request in flight one token. Weights of its own are NaN until they are written."""

    def __init__(
        self,
        source: ModelSource,
        dtype: torch.dtype,
        world: World,
        *,
        shared: Weights | None = None,
        lora: Lora | None = None,
    ) -> None:
        """`shared` are the weights of a trainer that holds the whole model on every rank."""
        tensors = _views(shared, source.architecture) if shared else _unwritten(source.architecture, dtype, world)
        self.replica = Replica.form(world, size=1)
        self.weights = _on_every_rank(source.architecture, tensors, world)
        self.adapters: Weights | None = None
        self.policy_version = 0
        self._device, self._shared, self._sleep_state = world.device, shared, SleepState()
        self._table, self._decoder = source.architecture, _decoder_over(tensors, source.config)
        if lora:
            self.adapters = _on_every_rank(lora.table, _unwritten(lora.table, dtype, world), world)
            _adapt(self._decoder, lora, self.adapters.tensors)
        self._head = tensors[EMBEDDING if source.architecture.dims.tied else HEAD]
        self._waiting: list[Request] = []
        self._running: list[_Sequence] = []
        self._batch: KvBatch | None = None  # one row per running sequence

    def submit(self, requests: Sequence[Request]) -> None:
        self._sleep_state.require_awake()
        self._waiting += requests

    @torch.inference_mode()
    def step(self) -> list[Response]:
        self._sleep_state.require_awake()
        if not self._running and not self._waiting:
            return []
        parts: list[tuple[KvBatch, torch.Tensor]] = []
        if self._batch is not None:
            tokens = torch.tensor([sequence.ids[-1] for sequence in self._running], device=self._device)
            parts.append((self._batch, self._batch.extend(self._decoder, tokens)))
        prompts = [request.prompt_ids for request in self._waiting]
        # One prompt at a time needs no padding or mask, and bounds the activations.
        prefilled = {
            prompt: KvBatch.prefill(self._decoder, torch.tensor(prompt, device=self._device))
            for prompt in dict.fromkeys(prompts)
        }
        parts += [prefilled[prompt] for prompt in prompts]
        self._running += [_Sequence(request) for request in self._waiting]
        self._waiting = []
        self._sample(torch.cat([hidden for _, hidden in parts]))
        return self._retire(KvBatch.joined([batch for batch, _ in parts]))

    def sleep(self) -> None:
        require_idle(len(self._waiting) + len(self._running), "sleep")  # no cache outlives its request
        self._sleep_state.sleep()

    def wake_weights(self) -> bool:
        return self._sleep_state.wake_weights()

    def weights_changed(self, policy_version: int) -> None:
        require_idle(len(self._waiting) + len(self._running), "change its weights")
        self._sleep_state.weights_changed()
        if self._shared:
            require_shared(_views(self._shared, self._table), self.weights.tensors)
        self.policy_version = policy_version

    def wake_cache(self) -> None:
        self._sleep_state.wake_cache()

    def close(self) -> None:
        self._waiting, self._running, self._batch = [], [], None

    def _sample(self, hidden: torch.Tensor) -> None:
        options = [sequence.request.options for sequence in self._running]
        logits = _float32_logits(hidden, self._head)
        logprobs = logits.div_(logits.new_tensor([[option.temperature or 1] for option in options])).log_softmax(-1)
        tokens = draw(
            truncated(logprobs, [option.top_k for option in options], [option.top_p for option in options]),
            [sequence.seed for sequence in self._running],
            [sequence.last_position for sequence in self._running],
        )
        chosen = logprobs.gather(-1, tokens[:, None])[:, 0]
        for sequence, token, logprob in zip(self._running, tokens.tolist(), chosen.tolist(), strict=True):
            sequence.ids.append(token)
            sequence.logprobs.append(logprob)

    def _retire(self, batch: KvBatch) -> list[Response]:
        responses = [sequence.response() for sequence in self._running]
        rows = [row for row, response in enumerate(responses) if response is None]
        if 0 < len(rows) < len(responses):
            batch.keep(rows)
        self._running = [self._running[row] for row in rows]
        self._batch = batch if rows else None
        return [require_finite(response) for response in responses if response is not None]


def _on_every_rank(table: Architecture, tensors: Mapping[str, torch.Tensor], world: World) -> Weights:
    return Weights(transformers_layout(table, world.size), world.rank, tensors)


def _unwritten(table: Architecture, dtype: torch.dtype, world: World) -> dict[str, torch.Tensor]:
    shapes = transformers_layout(table, 1).local_shapes[0]
    return {name: torch.full(shape, torch.nan, dtype=dtype, device=world.device) for name, shape in shapes.items()}


def _views(trainer: Weights, table: Architecture) -> dict[str, torch.Tensor]:
    """Rows of the trainer's fused and padded tensors, and its stacks of experts whole. Autograd doesn't see them."""
    shards = {
        spec.name: trainer.layout.shard_of(spec.name, trainer.rank) for spec in table.tensors if spec.expert is None
    }
    rows = {name: trainer.tensors[at.local_name].data[at.locate(at.box).index] for name, at in shards.items()}
    return rows | {spec.fused_name: trainer.tensors[spec.fused_name].data for spec in table.tensors if spec.expert == 0}


def _adapt(decoder: torch.nn.Module, lora: Lora, factors: Mapping[str, torch.Tensor]) -> None:
    def add_update(module: str, _: object, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        down, up = (factors[factor_name(module, factor)] for factor in "AB")
        return output.add_(F.linear(F.linear(inputs[0], down), up), alpha=lora.scale)

    for module in lora.modules:
        decoder.get_submodule(module.removeprefix("model.")).register_forward_hook(partial(add_update, module))


def _decoder_over(tensors: Mapping[str, torch.Tensor], config: PreTrainedConfig) -> torch.nn.Module:
    """The model without its head, whose parameters are these very tensors."""
    embedding = tensors[EMBEDDING]
    with torch.device("meta"):  # allocates nothing and draws no random number
        decoder = AutoModel.from_config(deepcopy(config), dtype=embedding.dtype, attn_implementation=ATTENTION)
    own = {name: tensors[f"model.{name}"].view_as(parameter) for name, parameter in decoder.named_parameters()}
    decoder.load_state_dict(own, assign=True)
    # RoPE's float32 frequencies are computed, not stored, so on meta they were lost.
    decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config).to(embedding.device)
    return decoder.requires_grad_(False).eval()


def _float32_logits(hidden: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    """The trainer's logits are float32; bfloat16 would round a logit of 20 by up to 0.06."""
    if head.is_cuda and head.dtype != torch.float32:
        return torch.mm(hidden, head.T, out_dtype=torch.float32)
    return (head.float() @ hidden.float().T).T.contiguous()  # for a few rows, a CPU is up to twice as fast this way
