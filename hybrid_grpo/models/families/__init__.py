"""One module per model family, named for its `model_type` without any `_text`.

A family is one function, `build_spec(config)`, from the text model's Hugging Face config to a `ModelSpec`. Beside it,
`REQUIRED` lists the config.json values that a model must have to be accepted. A set allows any of its values.
A family whose transformers class applies `partial_rotary_factor` sets `PARTIAL_ROPE = True`. One that runs in another
family's vLLM class names it in `VLLM_CLASS`.
"""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hybrid_grpo.models.blocks import Embedding, Head, Norm
from hybrid_grpo.models.mixers import Attention, GatedDeltaNet, Rope
from hybrid_grpo.models.mlps import DenseMLP, Experts
from hybrid_grpo.models.spec import Layer, ModelSpec


def build_attention(config: PreTrainedConfig, layer_type: str | None = None) -> Attention:
    """Return Llama's attention with the config's sizes and RoPE. Use `dataclasses.replace` for what differs.

    Give the `layer_type` if the config has RoPE parameters for each type.
    """
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if rope["rope_type"] == "default":
        width = int(head_dim * rope.get("partial_rotary_factor", 1))
        frequencies, factor = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width), 1.0
    else:
        frequencies, factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    sizes = config.num_attention_heads, config.num_key_value_heads, head_dim
    return Attention(*sizes, rope=Rope(tuple(frequencies.tolist()), factor))


def build_llama_like(
    config: PreTrainedConfig,
    *,
    mixers: Sequence[Attention | GatedDeltaNet] | None = None,
    mlps: Sequence[DenseMLP | Experts] | None = None,
    norm: Norm | None = None,
) -> ModelSpec:
    """Build the spec of a model with Llama's structure and config keys. What is not given is as in Llama.

    `mixers` and `mlps` have one block for each layer.
    """
    norm = norm or Norm(config.rms_norm_eps)
    mixers = mixers or [build_attention(config)] * config.num_hidden_layers
    mlps = mlps or [DenseMLP(config.intermediate_size)] * config.num_hidden_layers
    return ModelSpec(
        hidden=config.hidden_size,
        embedding=Embedding(config.vocab_size),
        layers=tuple(Layer(norm, mixer, norm, mlp) for mixer, mlp in zip(mixers, mlps, strict=True)),
        final_norm=norm,
        head=Head(config.vocab_size, tied=config.tie_word_embeddings),
    )
