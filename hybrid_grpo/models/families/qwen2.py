"""Qwen2 and Qwen2.5."""

from hybrid_grpo.models.decoder import decoder_tensors
from hybrid_grpo.models.spec import Dimensions, TensorSpec

REQUIRED = {"hidden_act": "silu"}


def tensors(dims: Dimensions) -> list[TensorSpec]:
    return decoder_tensors(dims, qkv_bias=True)
