"""Llama 2 and 3, and models of their shape such as SmolLM2."""

from hybrid_grpo.models.decoder import decoder_tensors
from hybrid_grpo.models.spec import Dimensions, TensorSpec

REQUIRED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


def tensors(dims: Dimensions) -> list[TensorSpec]:
    return decoder_tensors(dims)
