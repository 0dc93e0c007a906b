"""Llama 2 and 3, and models of their shape such as SmolLM2."""

from transformers import PreTrainedConfig

from hybrid_grpo.models.families import build_llama_like
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    return build_llama_like(config)
