"""Plain PyTorch versions of vLLM's compiled layers: paged attention, the gated delta net, experts and LoRA."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl

from hybrid_grpo.rollout.delta_net import DeltaState, continue_delta_net
from hybrid_grpo.rollout.vllm import fp8
from hybrid_grpo_kernels.widen import widen


def install() -> None:
    """Replace the kernels of the experts, the gated delta net and FP8. Call this before the model is built.

    Relies on MoE layers asking `select_unquantized_moe_backend`, which with LoRA would choose Triton even on a CPU.
    """
    unquantized_fused_moe_method.select_unquantized_moe_backend = lambda moe_config: (
        UnquantizedMoeBackend.CPU,
        PlainExperts,
    )
    # The first layer that is built registers this function as a torch operator.
    gdn_attention.cpu_gdn_attention_core = _delta_net_core
    # Unlike a GPU's kernels, these don't round the activations to FP8.
    fp8.choose_product = lambda shape, dtype, in_blocks: _fp8_linear
    fp8.Fp8Experts.fp8_backend, fp8.Fp8Experts.experts_cls = Fp8MoeBackend.CPU, PlainExperts


def _fp8_linear(layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, widen(layer.weight, layer.weight_scale_inv, x.dtype), bias)


def _delta_net_core(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: gdn_attention.LayerNameType
) -> None:
    """Run the convolution and the recurrence of each request on vLLM's paged states, and update them.

    Relies on the layer's `kv_cache`, whose matrices are [slots, heads, value_dim, key_dim], and on its metadata.
    """
    context = get_forward_context()
    if context.attn_metadata is None:  # a warm-up
        return
    layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
    batch, (tails, matrices) = context.attn_metadata[layer.prefix], layer.kv_cache
    tails = tails.mT if is_conv_state_dim_first() else tails
    starts = batch.non_spec_query_start_loc[: batch.num_decodes + batch.num_prefills + 1].long()
    slots = batch.non_spec_state_indices_tensor[: len(starts) - 1].long()
    if batch.has_initial_state is not None:
        fresh = slots[~batch.has_initial_state[: len(slots)]]
        tails[fresh], matrices[fresh] = 0, 0
    for length in set(starts.diff().tolist()):
        rows = starts.diff() == length
        tokens, own = starts[:-1][rows, None] + torch.arange(length), slots[rows]
        state = DeltaState(tails[own], matrices[own].mT.float())
        core_attn_out[tokens], state = continue_delta_net(layer, mixed_qkv[tokens], b[tokens], a[tokens], state)
        tails[own], matrices[own] = state.tail, state.matrix.mT.to(matrices.dtype)


@dataclass(frozen=True)
class AttentionBatch:
    """The requests that have the same number of new tokens in a step, and so share one SDPA call."""

    tokens: Tensor  # [requests, new]: indices into the flattened batch
    entries: Tensor  # [requests, kv_heads, context]: rows of the cache, seen as [-1, 2 * head_dim]
    ages: Tensor  # [requests, 1, new, context]: how far each key lies before each query; negative after it


class AttentionBatchBuilder(AttentionMetadataBuilder):
    """Computes the indices once per step, for all layers."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the parent
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> list[AttentionBatch]:
        batch = common_attn_metadata
        lengths = batch.query_start_loc[: batch.num_reqs + 1].diff()
        return [
            self._build_batch(batch, torch.where(lengths == query_length)[0], query_length)
            for query_length in set(lengths.tolist())
        ]

    def _build_batch(self, batch: CommonAttentionMetadata, rows: Tensor, query_length: int) -> AttentionBatch:
        block, heads = self.kv_cache_spec.block_size, self.kv_cache_spec.num_kv_heads
        last = batch.seq_lens[rows, None].long() - 1
        context = torch.arange(int(last.max()) + 1)
        # A shorter request repeats its last entry: unwritten memory may hold NaN, which passes through a mask.
        positions = context.minimum(last)
        blocks = batch.block_table_tensor[rows[:, None], positions // block].long()
        first_head = blocks * heads * block + positions % block
        return AttentionBatch(
            tokens=batch.query_start_loc[rows, None] + torch.arange(query_length),
            entries=first_head[:, None] + block * torch.arange(heads)[:, None],
            ages=(last + torch.arange(1 - query_length, 1))[:, None, :, None] - context,
        )


class PlainAttention(CPUAttentionBackendImpl):
    """Causal attention over vLLM's paged cache, through PyTorch's SDPA.

    Relies on the parent backend's cache shape, [blocks, kv_heads, block, 2 * head_dim], and on vLLM calling
    `do_kv_cache_update` before `forward`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        biased = self.alibi_slopes is not None or self.sinks is not None or self.logits_soft_cap
        if biased or self.attn_type != "decoder":
            raise NotImplementedError("vLLM on a CPU supports only causal attention with no bias.")

    def do_kv_cache_update(
        self, layer: object, key: Tensor, value: Tensor, cache: Tensor, slot_mapping: Tensor
    ) -> None:
        block = cache.shape[2]  # the CPU runner pads no batch, so every slot is valid
        cache[slot_mapping // block, :, slot_mapping % block] = torch.cat([key, value], dim=-1)

    def forward(
        self,
        layer: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        batches: list[AttentionBatch],
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        """Write the attention's result into `output`. It and `query` are [tokens, heads, head_dim]."""
        entries = cache.view(-1, 2 * self.head_size)
        for batch in batches:
            keys, values = F.embedding(batch.entries, entries).chunk(2, dim=-1)
            visible = batch.ages >= 0
            if self.sliding_window != -1:
                visible &= batch.ages < self.sliding_window
                # Blocks before the window have been freed, and may hold NaN.
                unseen = ~visible.any(2)[..., None]
                keys, values = keys.masked_fill(unseen, 0), values.masked_fill(unseen, 0)
            queries = query[batch.tokens].transpose(1, 2)
            attended = F.scaled_dot_product_attention(queries, keys, values, visible, scale=self.scale, enable_gqa=True)
            output[batch.tokens] = attended.transpose(1, 2)
        return output


class PlainBackend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[PlainAttention]:
        return PlainAttention

    @staticmethod
    def get_builder_cls() -> type[AttentionBatchBuilder]:
        return AttentionBatchBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(1)]


class PlainExperts(CPUUnquantizedExperts):
    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """Leave the weights as they are. The parent class would pad and repack them."""

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        **_: Any,
    ) -> None:
        if expert_map is not None:  # with expert parallelism: each expert's index on this rank, or -1
            topk_ids = expert_map[topk_ids]
        total = hidden_states.new_zeros(output.shape, dtype=topk_weights.dtype)  # `output` may be the input's memory
        for expert in topk_ids[topk_ids >= 0].unique().tolist():
            tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
            gate_up, down = w1[expert], w2[expert]
            if self.w1_scale is not None:
                gate_up = widen(gate_up, self.w1_scale[expert], output.dtype)
                down = widen(down, self.w2_scale[expert], output.dtype)
            gate, up = F.linear(hidden_states[tokens], gate_up).chunk(2, dim=-1)
            total.index_add_(0, tokens, F.linear(F.silu(gate) * up, down) * topk_weights[tokens, choices, None])
        output.copy_(total)


class PlainLora(PunicaWrapperCPU):
    def add_lora_linear(
        self, y: Tensor, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], scale: float, output_slices: Sequence[int]
    ) -> None:
        """Add the LoRA update to `y` [tokens, outputs]. Relies on `token_lora_indices`: each token's slot, or -1."""
        if self.no_lora:
            return
        for slot in range(len(a[0])):
            unused = (self.token_lora_indices != slot)[:, None]
            for part, down, up in zip(y.split(list(output_slices), dim=-1), a, b, strict=True):
                part.addmm_((x @ down[slot, 0].T).masked_fill_(unused, 0), up[slot, 0].T, alpha=scale)
