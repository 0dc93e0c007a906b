"""Megatron's layer, local or Transformer Engine's, with the parts that it lacks or lays out differently from vLLM."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import (
    TELayerNormColumnParallelLinear,
    TERowParallelLinear,
)
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, layers
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from hybrid_grpo.parallel.extensions import APEX, extension
from hybrid_grpo.parallel.model.attention import packed_attention
from hybrid_grpo.parallel.packing import PackedRow
from hybrid_grpo_kernels.backend import add_matmul
from hybrid_grpo_kernels.rope import rotate
from hybrid_grpo_kernels.swiglu import swiglu

# Each kind of linear, and its switch for adding the weight's gradient straight into DDP's buffer. They are looked up by
# type(): without Transformer Engine, Megatron's wrappers of its layers are no classes.
FUSION_SWITCHES = {
    ColumnParallelLinear: "gradient_accumulation_fusion",
    RowParallelLinear: "gradient_accumulation_fusion",
    TELayerNormColumnParallelLinear: "fuse_wgrad_accumulation",
    TERowParallelLinear: "fuse_wgrad_accumulation",
}


def is_linear(module: nn.Module) -> bool:
    return type(module) in FUSION_SWITCHES


def splits_inputs(linear: nn.Module) -> bool:
    return type(linear) in (RowParallelLinear, TERowParallelLinear)


def weight_input(linear: nn.Module, inputs: Tensor) -> Tensor:
    """What the weight multiplies. A linear with a norm fused into it keeps that to itself, so it is computed again."""
    norm = getattr(linear, "layer_norm_weight", None)
    return inputs if norm is None else F.rms_norm(inputs, norm.shape, norm, linear.eps)  # type: ignore[arg-type]


def fuse_gradient_accumulation(model: nn.Module) -> None:
    """A linear's weight gradient is then neither rounded to bfloat16 nor stored before it is added.

    Megatron's own switch refuses to work without apex, to which its local linears leave that one product, by this name
    in their module. apex's may round float32.
    """
    if not (extension(APEX).is_active and next(model.parameters()).dtype == torch.bfloat16):
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate)
    for linear in filter(is_linear, model.modules()):
        setattr(linear, FUSION_SWITCHES[type(linear)], True)


def _accumulate(inputs: Tensor, output_grad: Tensor, total: Tensor) -> None:
    add_matmul(total, output_grad.T, inputs)


class GatedMLP(MLP):
    """Megatron's own fusion goes through torch.compile, and so compiles again when a row's length changes."""

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        gate_up, _no_bias = self.linear_fc1(hidden_states)
        return self.linear_fc2(swiglu(gate_up))


LAYER_SPECS = {
    "local": partial(get_gpt_layer_local_spec, normalization="RMSNorm"),
    "transformer_engine": get_gpt_layer_with_transformer_engine_spec,
}


class RMSNorm(nn.RMSNorm):
    """Megatron's own refuses sequence parallelism, and ignores the model's dtype and device."""

    returns_residual = False

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        super().__init__(hidden_size, eps, device=device, dtype=config.params_dtype)
        # Tells Megatron to sum this gradient over the TP ranks, each of which saw a part of the sequence.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class RowParams(PackedSeqParams):
    """What a layer needs to know of a row: the one argument that recomputation passes on untouched."""

    def __init__(self, row: PackedRow, dropout_seed: int | None) -> None:
        super().__init__()
        self.row, self.dropout_seed = row, dropout_seed
        self.routes: Tensor | None = None  # the model puts this rank's here: [tokens, layers, experts per token]


class PackedCoreAttention(nn.Module):
    def __init__(self, pg_collection: Any, **megatron_options: Any) -> None:
        super().__init__()
        self._group = pg_collection.cp

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *_: None, attention_bias: Tensor, packed_seq_params: RowParams, **__: Any
    ) -> Tensor:
        """[row, 1, heads, d] -> [row, 1, heads * d]. `attention_bias` brings RoPE's cosines and sines."""
        q, k = (rotate(x.squeeze(1), attention_bias) for x in (q, k))
        output = packed_attention(q, k, v.squeeze(1), packed_seq_params.row.pattern, self._group)
        return output.view(len(q), 1, -1)


class StackedSelfAttention(SelfAttention):
    """Keeps a rank's QKV rows as [q | k | v], like vLLM. Megatron interleaves them by KV head."""

    def forward(self, *args: Any, rotary_pos_emb: Tensor, **options: Any) -> Any:
        """The core attention rotates in one kernel. The bias is the only tensor that Megatron passes it untouched."""
        return super().forward(*args, **options | {"attention_bias": rotary_pos_emb})

    def get_query_key_value_tensors(self, hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor, Tensor]:
        mixed, _bias = self.linear_qkv(hidden_states)
        heads = mixed.unflatten(-1, (-1, self.hidden_size_per_attention_head))
        kv_heads = self.num_query_groups_per_partition
        query, key, value = heads.split([self.num_attention_heads_per_partition, kv_heads, kv_heads], dim=2)
        if self.config.qk_layernorm:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        return query, key, value


def block_spec(config: TransformerConfig, layers: int) -> TransformerBlockSubmodules:
    spec = LAYER_SPECS[config.transformer_impl]()
    layer, attention = spec.submodules, spec.submodules.self_attention
    for norm in ("input_layernorm", "pre_mlp_layernorm"):
        if getattr(layer, norm) is not IdentityOp:  # else the next linear has it
            setattr(layer, norm, RMSNorm)
    layer.mlp = partial(GatedMLP.as_mlp_submodule, **layer.mlp.keywords)
    attention.module = StackedSelfAttention
    attention.submodules.core_attention = PackedCoreAttention
    if config.qk_layernorm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = RMSNorm
    return TransformerBlockSubmodules(layer_specs=[spec] * layers, layer_norm=RMSNorm)
