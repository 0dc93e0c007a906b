"""Mistral 7B and Nemo, with or without a sliding window."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hybrid_grpo.models.families import build_attention, build_llama_like
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    # vLLM reads these, and transformers' class for this model_type doesn't.
    "layer_types": None,
    "llama_4_scaling": None,
}


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    attention = replace(build_attention(config), window=config.sliding_window)
    return build_llama_like(config, mixers=[attention] * config.num_hidden_layers)
