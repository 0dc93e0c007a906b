"""Gemma 3: the text-only checkpoints, and the text model of the others."""

from dataclasses import replace

from transformers import PreTrainedConfig

from hybrid_grpo.models.blocks import Embedding, Norm
from hybrid_grpo.models.families import build_attention, build_llama_like
from hybrid_grpo.models.mlps import DenseMLP
from hybrid_grpo.models.spec import ModelSpec

REQUIRED = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "attention_dropout": 0,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": {False, None},
}
VISION = ("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector.")


def build_spec(config: PreTrainedConfig) -> ModelSpec:
    norm, scale = Norm(config.rms_norm_eps, zero_centered=True), config.query_pre_attn_scalar**-0.5
    windows = {"sliding_attention": config.sliding_window, "full_attention": None}
    mixers = [
        replace(build_attention(config, kind), qk_norm=norm, softmax_scale=scale, window=windows[kind])
        for kind in config.layer_types
    ]
    mlps = [DenseMLP(config.intermediate_size, activation="gelu_tanh")] * len(mixers)
    spec = build_llama_like(config, mixers=mixers, mlps=mlps, norm=norm)
    return replace(
        spec,
        embedding=Embedding(config.vocab_size, scale=config.hidden_size**0.5),
        layers=tuple(replace(layer, output_norm=norm) for layer in spec.layers),
        carried=VISION,
    )
