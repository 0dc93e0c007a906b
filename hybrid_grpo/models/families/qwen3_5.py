"""Dense Qwen3.5 and 3.6, on text. Three layers in four are gated delta nets."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hybrid_grpo.models.blocks import Norm
from hybrid_grpo.models.families import build_attention, build_llama_like
from hybrid_grpo.models.mixers import GatedDeltaNet
from hybrid_grpo.models.mlps import DenseMLP, Experts
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0,
    # vLLM reads these, and transformers doesn't.
    "attn_output_gate": True,
    "output_gate_type": {None, "silu", "swish"},
    "linear_allow_neg_eigval": False,
    "mamba_ssm_dtype": {None, "float32"},
}
PARTIAL_ROPE = True


def build_spec(config: PreTrainedConfig, mlp: DenseMLP | Experts | None = None) -> ModelSpec:
    norm = Norm(config.rms_norm_eps, zero_centered=True)
    attention = replace(build_attention(config), qk_norm=norm, gated=True)
    delta_net = GatedDeltaNet(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        eps=config.rms_norm_eps,
    )
    mixers = [delta_net if kind == "linear_attention" else attention for kind in config.layer_types]
    spec = build_llama_like(config, mixers=mixers, mlps=[mlp] * len(mixers) if mlp else None, norm=norm)
    return replace(spec, carried=("model.visual.", "mtp."))
