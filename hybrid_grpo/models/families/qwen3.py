"""Dense Qwen3."""

from transformers import PreTrainedConfig

from hybrid_grpo.models.families import build_llama_like
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {"hidden_act": "silu", "attention_bias": False}


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    return build_llama_like(config, qk_norm=True)
