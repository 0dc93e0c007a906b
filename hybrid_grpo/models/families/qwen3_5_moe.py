"""Qwen3.5's and 3.6's mixtures of experts, on text."""

from transformers import PreTrainedConfig

from hybrid_grpo.models.families import qwen3_5
from hybrid_grpo.models.mlps import Experts, SharedExpert
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = qwen3_5.REQUIRED | {"mlp_only_layers": [], "norm_topk_prob": True}
PARTIAL_ROPE = True


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    shared = SharedExpert("shared_expert", config.shared_expert_intermediate_size, gated=True)
    experts = Experts(config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, shared=shared)
    return qwen3_5.build_spec(config, experts)
