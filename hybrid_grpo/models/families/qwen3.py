"""Dense Qwen3."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hybrid_grpo.models.blocks import Norm
from hybrid_grpo.models.families import build_attention, build_llama_like
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {"hidden_act": "silu", "attention_bias": False}


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    attention = replace(build_attention(config), qk_norm=Norm(config.rms_norm_eps))
    return build_llama_like(config, mixers=[attention] * config.num_hidden_layers)
