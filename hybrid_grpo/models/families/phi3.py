"""Phi-3 and Phi-4, whose files hold one qkv_proj and one gate_up_proj."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hybrid_grpo.models.families import build_attention, build_llama_like
from hybrid_grpo.models.mlps import DenseMLP
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {"hidden_act": "silu", "attention_bias": False, "attention_dropout": 0, "resid_pdrop": 0}
# The same computation. For Phi's own class, vLLM would split the fused rows over TP ranks without regard to the heads.
VLLM_CLASS = "MistralForCausalLM"
PARTIAL_ROPE = True


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    attention = replace(build_attention(config), window=config.sliding_window, fused_in_files=True)
    mlp, layers = DenseMLP(config.intermediate_size, fused_in_files=True), config.num_hidden_layers
    return build_llama_like(config, mixers=[attention] * layers, mlps=[mlp] * layers)
