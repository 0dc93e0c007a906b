"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hybrid_grpo.models.blocks import Norm
from hybrid_grpo.models.families import build_attention, build_llama_like
from hybrid_grpo.models.mlps import DenseMLP, Experts
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "use_sliding_window": False,
    # Dense layers among the experts build and train, but are untested with vLLM, router replay and PEFT.
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
}


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    experts = Experts(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob
    )
    mlps: list[DenseMLP | Experts] = []
    for index in range(config.num_hidden_layers):
        has_experts = index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
        mlps.append(experts if has_experts else DenseMLP(config.intermediate_size))
    attention = replace(build_attention(config), qk_norm=Norm(config.rms_norm_eps))
    return build_llama_like(config, mixers=[attention] * len(mlps), mlps=mlps)
