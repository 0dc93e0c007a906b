"""The table from each type of block to its Megatron module.

A builder takes its block's fields as keyword arguments. A field that it has no argument for is an error, so a new field
of a block can't be ignored silently.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec

from hybrid_grpo.models.blocks import Block, Embedding, Head, Norm
from hybrid_grpo.models.fp8 import Fp8
from hybrid_grpo.models.mixers import Attention, GatedDeltaNet, Rope
from hybrid_grpo.models.mlps import DenseMLP, Experts, SharedExpert
from hybrid_grpo.models.spec import Layer
from hybrid_grpo.parallel.model import delta_net
from hybrid_grpo.parallel.model.layers import (
    SWIGLU,
    GatedMLP,
    GeluMLP,
    OutputNormLayer,
    PackedCoreAttention,
    RMSNorm,
    StackedSelfAttention,
)
from hybrid_grpo.parallel.model.moe import ExpertLayer, Router, StackedExperts
from hybrid_grpo.resharding.model_layouts import padded_vocab

# Megatron's stock layer for each --transformer_impl. The builders keep its linear layers and replace the rest.
LAYER_SPECS = {
    "local": partial(get_gpt_layer_local_spec, normalization="RMSNorm"),
    "transformer_engine": get_gpt_layer_with_transformer_engine_spec,
}


@dataclass(frozen=True)
class BuildContext:
    transformer_impl: str
    tp: int
    ep: int

    def stock_layer(self) -> ModuleSpec:
        """Return a new copy of Megatron's layer spec, which the caller may change."""
        return LAYER_SPECS[self.transformer_impl]()


@dataclass(frozen=True)
class BuiltBlock:
    module: Any = None  # for the block's slot in Megatron's layer spec. GPTModel builds the embedding and the head
    config: Mapping[str, Any] = field(default_factory=dict)  # arguments of TransformerConfig
    model_arguments: Mapping[str, Any] = field(default_factory=dict)  # arguments of GPTModel, and `embedding_scale`
    fuses_norm: bool = False  # the module's first linear layer also applies the norm before the block


def build_block(block: Block, context: BuildContext) -> BuiltBlock:
    """Call the block's builder. Raise if there is none, or if the builder doesn't handle one of the block's fields."""
    kind = type(block)
    if kind not in BUILDERS:
        raise NotImplementedError(f"{kind.__name__} has no builder. Add one to BUILDERS.")
    values = {item.name: getattr(block, item.name) for item in fields(block)}
    if unhandled := sorted(values.keys() - inspect.signature(BUILDERS[kind]).parameters.keys()):
        raise NotImplementedError(f"The builder of {kind.__name__} doesn't handle its field {', '.join(unhandled)}.")
    return BUILDERS[kind](context, **values)


def build_layer(layer: Layer, context: BuildContext) -> ModuleSpec:
    """Return Megatron's spec for one layer."""
    input_norm, mixer, mlp_norm, mlp = (build_block(block, context) for block in layer.blocks)
    spec = context.stock_layer()
    spec.submodules.input_layernorm = IdentityOp if mixer.fuses_norm else input_norm.module
    spec.submodules.self_attention = mixer.module
    spec.submodules.pre_mlp_layernorm = IdentityOp if mlp.fuses_norm else mlp_norm.module
    spec.submodules.mlp = mlp.module
    if layer.output_norm:
        merge_arguments([input_norm.config, build_block(layer.output_norm, context).config])  # it reads the same keys
        spec.module = OutputNormLayer
    return spec


def merge_arguments(requests: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the arguments that the blocks ask for. Raise if two disagree, since all layers share one config."""
    merged: dict[str, Any] = {}
    for arguments in requests:
        for name, value in arguments.items():
            if merged.setdefault(name, value) != value:
                raise NotImplementedError(
                    f"The model's blocks need both {name} = {merged[name]!r} and {value!r}, "
                    "but Megatron's GPTModel has one value for all layers."
                )
    return merged


def _build_embedding(context: BuildContext, *, vocab: int, scale: float) -> BuiltBlock:
    return BuiltBlock(model_arguments={"vocab_size": padded_vocab(vocab, context.tp), "embedding_scale": scale})


def _build_head(context: BuildContext, *, vocab: int, tied: bool) -> BuiltBlock:
    arguments = {"vocab_size": padded_vocab(vocab, context.tp), "share_embeddings_and_output_weights": tied}
    return BuiltBlock(model_arguments=arguments)


def _build_norm(context: BuildContext, *, eps: float, zero_centered: bool) -> BuiltBlock:
    config = {"normalization": "RMSNorm", "layernorm_epsilon": eps, "layernorm_zero_centered_gamma": zero_centered}
    return BuiltBlock(RMSNorm, config)


def _build_attention(
    context: BuildContext,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    qkv_bias: bool,
    qk_norm: Norm | None,
    rope: Rope | None,
    window: int | None,
    softmax_scale: float | None,
    gated: bool,
    fused_in_files: bool,  # changes only the tensors' names
) -> BuiltBlock:
    stock = context.stock_layer().submodules
    attention = stock.self_attention
    attention.module = StackedSelfAttention
    attention.submodules.core_attention = partial(PackedCoreAttention, rope=rope, window=window, scale=softmax_scale)
    config = {
        "num_attention_heads": heads,
        "num_query_groups": max(kv_heads, context.tp),  # with more ranks than KV heads, each rank holds a full head
        "kv_channels": head_dim,
        "add_bias_linear": False,
        "add_qkv_bias": qkv_bias,
        "qk_layernorm": qk_norm is not None,
        "attention_output_gate": gated,
    }
    if qk_norm:
        norm = build_block(qk_norm, context)
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = norm.module
        config |= norm.config
    return BuiltBlock(attention, config, fuses_norm=stock.input_layernorm is IdentityOp)


def _build_delta_net(
    context: BuildContext,
    *,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    conv_width: int,
    eps: float,
) -> BuiltBlock:
    """Build a gated delta net, which has Megatron's own linear layers with either --transformer_impl."""
    block = GatedDeltaNet(key_heads, value_heads, key_dim, value_dim, conv_width, eps)
    return BuiltBlock(ModuleSpec(delta_net.GatedDeltaNet, params={"block": block}))


def _build_dense_mlp(context: BuildContext, *, intermediate: int, activation: str, fused_in_files: bool) -> BuiltBlock:
    stock = context.stock_layer().submodules
    mlp = partial({"silu": GatedMLP, "gelu_tanh": GeluMLP}[activation].as_mlp_submodule, **stock.mlp.keywords)
    return BuiltBlock(
        mlp, {"ffn_hidden_size": intermediate, **SWIGLU}, fuses_norm=stock.pre_mlp_layernorm is IdentityOp
    )


def _build_experts(
    context: BuildContext,
    *,
    count: int,
    per_token: int,
    intermediate: int,
    renormalized: bool,
    score: str,
    scale: float,
    shared: SharedExpert | None,
) -> BuiltBlock:
    """Build a mixture of experts that drops no token and has no auxiliary loss."""
    config = {
        "num_moe_experts": count,
        "moe_router_topk": per_token,
        "moe_ffn_hidden_size": intermediate,
        "moe_router_pre_softmax": not renormalized,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",
        "expert_model_parallel_size": context.ep,
        "expert_tensor_parallel_size": 1,
        **SWIGLU,
    }
    parts = MoESubmodules(experts=StackedExperts, router=partial(Router, sigmoid=score == "sigmoid", scale=scale))
    if shared:
        config |= {"moe_shared_expert_intermediate_size": shared.intermediate, "moe_shared_expert_gate": shared.gated}
        linears = LAYER_SPECS["local"]().submodules.mlp.keywords["submodules"]  # the others would fuse a norm
        parts.shared_experts = partial(SharedExpertMLP, submodules=linears)
    return BuiltBlock(partial(ExpertLayer, submodules=parts), config)


def _build_fp8(context: BuildContext, *, in_blocks: bool, split_widths: object, experts: int) -> BuiltBlock:
    """Build nothing: `PackedGPT` allocates each tensor with the dtype and the shape that the spec lists."""
    return BuiltBlock()


BUILDERS: dict[type[Block], Callable[..., BuiltBlock]] = {
    Embedding: _build_embedding,
    Norm: _build_norm,
    Attention: _build_attention,
    GatedDeltaNet: _build_delta_net,
    DenseMLP: _build_dense_mlp,
    Experts: _build_experts,
    Head: _build_head,
    Fp8: _build_fp8,
}
