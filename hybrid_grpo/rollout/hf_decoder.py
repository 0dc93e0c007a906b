"""transformers' decoder on given weights, with a cache whose sequences can join and leave at any step."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.parametrize import register_parametrization
from transformers import AttentionInterface, AutoModel

from hybrid_grpo.models.blocks import EMBEDDING
from hybrid_grpo.models.fp8 import FP8, SCALES
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.rollout.delta_net import DeltaState, continue_delta_net
from hybrid_grpo_kernels.widen import widen

ATTENTION = "hybrid_grpo"  # the `attn_implementation` that the decoder must have
CACHE_GROWTH = 64  # positions that are added when the cache is full
# Without cuDNN, which builds a new plan for every sequence length.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Keywords that transformers forwards to every attention function, and that don't affect the result.
IGNORED_KEYWORDS = ("position_ids", "use_cache", "states")

# (layer, query, key, value, softmax scale, window) -> output. The tensors are [rows, heads, tokens, head_dim].
type Attend = Callable[[int, Tensor, Tensor, Tensor, float | None, int | None], Tensor]


@dataclass
class KVCache:
    """The keys and values of a batch of sequences, which can join and leave at any step.

    transformers' `DynamicCache` and `StaticCache` keep one length for all rows, and can't add a row to a running batch.
    So prompts would have to be padded and prefilled together, instead of once each. `DynamicCache` also copies itself
    entirely for every token, and `StaticCache` allocates the maximum length up front.
    """

    layers: dict[int, Tensor]  # each [key and value, rows, kv_heads, capacity, head_dim], zero after a row's tokens
    states: dict[int, DeltaState]  # of the linear-attention layers
    lengths: list[int]  # the tokens of each row

    @classmethod
    def prefill(cls, decoder: nn.Module, prompt: Tensor) -> tuple["KVCache", Tensor]:
        """Run one prompt [tokens], and return its cache and its last hidden state [1, hidden]."""
        cache = cls({}, {}, [len(prompt)])
        layers = cache.layers

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            layers[layer] = torch.stack([key, value])
            key, value = layers[layer].repeat_interleave(query.shape[1] // key.shape[1], dim=2)
            mask = None
            if window and window < len(prompt):
                mask = prompt.new_ones(len(prompt), len(prompt), dtype=torch.bool).tril_().triu_(1 - window)
            return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)

        return cache, _last_hidden(decoder, prompt[None], None, attend, cache.states)

    @classmethod
    def concatenate(cls, batches: Sequence["KVCache"]) -> "KVCache":
        """Return a cache with the rows of all `batches`, in order. The same batch may be given several times."""
        if len(batches) == 1:
            return batches[0]
        lengths = [length for batch in batches for length in batch.lengths]
        layers = {
            layer: torch.cat([_resize(batch.layers[layer], max(lengths)) for batch in batches], dim=1)
            for layer in batches[0].layers
        }
        states = {
            layer: DeltaState(*map(torch.cat, zip(*(batch.states[layer] for batch in batches), strict=True)))
            for layer in batches[0].states
        }
        return cls(layers, states, lengths)

    def keep(self, rows: list[int], device: torch.device) -> None:
        """Keep only these rows, and drop the capacity that only the others needed."""
        self.lengths = [self.lengths[row] for row in rows]
        index, capacity = torch.tensor(rows, device=device), max(self.lengths) + CACHE_GROWTH
        for layer, cache in self.layers.items():
            self.layers[layer] = cache[:, :, :, :capacity].index_select(1, index)
        for layer, state in self.states.items():
            self.states[layer] = DeltaState(*(part.index_select(0, index) for part in state))

    def extend(self, decoder: nn.Module, tokens: Tensor) -> Tensor:
        """Add one token [rows] to every row, and return its hidden state [rows, hidden]."""
        width, positions = max(self.lengths) + 1, tokens.new_tensor(self.lengths)
        rows = torch.arange(len(tokens), device=tokens.device)
        ages = positions.view(-1, 1, 1, 1) - torch.arange(width, device=tokens.device)
        causal = None if len(set(self.lengths)) == 1 else ages >= 0

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            mask = (ages >= 0) & (ages < window) if window and window < width else causal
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
        return _last_hidden(decoder, tokens[:, None], positions[:, None], attend, self.states)


def _resize(cache: Tensor, capacity: int) -> Tensor:
    return cache if cache.shape[3] == capacity else F.pad(cache, (0, 0, 0, capacity - cache.shape[3]))


def _last_hidden(
    decoder: nn.Module, ids: Tensor, positions: Tensor | None, attend: Attend, states: dict[int, DeltaState]
) -> Tensor:
    with sdpa_kernel(SDPA_BACKENDS):
        hidden = decoder(ids, position_ids=positions, use_cache=False, attend=attend, states=states).last_hidden_state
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
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Run causal attention, and raise if the model asks for more, such as a softcap.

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
    return attend(module.layer_idx, query, key, value, scaling, sliding_window).transpose(1, 2), None


AttentionInterface.register(ATTENTION, _attention)


def _delta_net(layer: Any, hidden_states: Tensor, *, states: dict[int, DeltaState], **_: Any) -> Tensor:
    """Replace the `forward` of transformers' gated delta net, to keep its state in `states` and not in a cache."""
    qkv, b, a = (projection(hidden_states) for projection in (layer.in_proj_qkv, layer.in_proj_b, layer.in_proj_a))
    state = states.get(layer.layer_idx) or DeltaState(
        qkv.new_zeros(len(qkv), layer.conv_kernel_size - 1, layer.conv_dim),
        qkv.new_zeros(len(qkv), layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32),
    )
    output, states[layer.layer_idx] = continue_delta_net(layer, qkv, b, a, state)
    return layer.out_proj(layer.norm(output, layer.in_proj_z(hidden_states).view_as(output)).flatten(2))


def add_lora_hooks(decoder: torch.nn.Module, lora: Lora, factors: Mapping[str, torch.Tensor]) -> None:
    def add_update(module: str, _: object, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        down, up = (factors[lora.factor_name(module, factor)] for factor in "AB")
        return output.add_(F.linear(F.linear(inputs[0], down), up), alpha=lora.scale)

    for module in lora.modules:
        decoder.get_submodule(module.removeprefix("model.")).register_forward_hook(partial(add_update, module))


class _Widening(torch.nn.Module):
    """Widens an FP8 matrix, or a stack of them, each time that its module reads it."""

    def __init__(self, scales: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self._scales, self._dtype = scales, dtype

    def forward(self, weight: Tensor) -> Tensor:
        return widen(weight.flatten(0, -2), self._scales, self._dtype).view(weight.shape)


def build_decoder(tensors: Mapping[str, torch.Tensor], source: ModelSource) -> torch.nn.Module:
    """Build the model without its lm_head, with `tensors` themselves as its parameters."""
    embedding = tensors[EMBEDDING]
    with torch.device("meta"):  # allocates nothing and draws no random number
        decoder = AutoModel.from_config(deepcopy(source.config), dtype=embedding.dtype, attn_implementation=ATTENTION)
    own = {name: tensors[f"model.{name}"].view_as(parameter) for name, parameter in decoder.state_dict().items()}
    decoder.load_state_dict(own, assign=True)
    for name in [name for name, tensor in own.items() if tensor.dtype == FP8]:
        module, _, leaf = name.rpartition(".")
        widening = _Widening(tensors[f"model.{name}{SCALES}"], embedding.dtype)
        register_parametrization(decoder.get_submodule(module), leaf, widening, unsafe=True)
    # RoPE's float32 frequencies are computed, not stored, so on meta they were lost.
    decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config).to(embedding.device)
    if (scale := source.spec.embedding.scale) != 1:
        decoder.embed_tokens.embed_scale = torch.tensor(scale, device=embedding.device)
    for layer in decoder.layers:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn.forward = partial(_delta_net, layer.linear_attn)
    return decoder.requires_grad_(False).eval()
