"""Llama 2 and 3, and models of their shape such as SmolLM2."""

from hybrid_grpo.models.architecture import Dimensions, TensorSpec
from hybrid_grpo.models.decoder import decoder_tensors

REQUIRED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


def tensors(dims: Dimensions) -> list[TensorSpec]:
    return decoder_tensors(dims)
