"""SmolLM3, in which some layers have no RoPE."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hybrid_grpo.models.families import build_attention, build_llama_like
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "attention_dropout": 0}


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    attention, uses_rope = build_attention(config), config.no_rope_layers[: config.num_hidden_layers]
    return build_llama_like(config, mixers=[attention if rope else replace(attention, rope=None) for rope in uses_rope])
