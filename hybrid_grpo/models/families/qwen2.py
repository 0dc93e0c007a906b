"""Qwen2 and Qwen2.5."""

from transformers import PreTrainedConfig

from hybrid_grpo.models.families import build_llama_like
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {"hidden_act": "silu"}


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    return build_llama_like(config, qkv_bias=True)
