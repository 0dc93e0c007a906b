"""GLM-4.5 and 4.6, which have dense first layers, a sigmoid router and shared experts."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hybrid_grpo.models.blocks import Norm
from hybrid_grpo.models.families import build_attention, build_llama_like
from hybrid_grpo.models.mlps import DenseMLP, Experts, SharedExpert
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {"hidden_act": "silu", "attention_dropout": 0, "n_group": 1, "topk_group": 1}
PARTIAL_ROPE = True


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    qk_norm = Norm(config.rms_norm_eps) if config.use_qk_norm else None
    attention = replace(build_attention(config), qkv_bias=config.attention_bias, qk_norm=qk_norm)
    experts = Experts(
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        config.norm_topk_prob,
        score="sigmoid",
        scale=config.routed_scaling_factor,
        shared=SharedExpert("shared_experts", config.moe_intermediate_size * config.n_shared_experts),
    )
    dense, layers = DenseMLP(config.intermediate_size), config.num_hidden_layers
    mlps = [dense if index < config.first_k_dense_replace else experts for index in range(layers)]
    spec = build_llama_like(config, mixers=[attention] * layers, mlps=mlps)
    return replace(spec, carried=(f"model.layers.{layers}.",))  # the layer for multi-token prediction
