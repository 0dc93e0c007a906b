"""Qwen2 and Qwen2.5."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hybrid_grpo.models.families import build_attention, build_llama_like
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {"hidden_act": "silu"}


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    attention = replace(build_attention(config), qkv_bias=True)
    return build_llama_like(config, mixers=[attention] * config.num_hidden_layers)
