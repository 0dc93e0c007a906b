"""Qwen3's mixtures of experts, such as Qwen3-30B-A3B."""

from transformers import PreTrainedConfig

from hybrid_grpo.models.decoder import decoder_tensors
from hybrid_grpo.models.spec import Dimensions, Experts, TensorSpec

REQUIRED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "use_sliding_window": False,
    # Every layer has experts.
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
}


def experts(config: PreTrainedConfig) -> Experts:
    return Experts(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob)


def tensors(dims: Dimensions) -> list[TensorSpec]:
    return decoder_tensors(dims, qk_norm=True)
