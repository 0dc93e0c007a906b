"""Qwen2 and Qwen2.5."""

from hybrid_grpo.models.architecture import Dimensions, TensorSpec
from hybrid_grpo.models.decoder import decoder_tensors

REQUIRED = {"hidden_act": "silu"}


def tensors(dims: Dimensions) -> list[TensorSpec]:
    return decoder_tensors(dims, qkv_bias=True)
