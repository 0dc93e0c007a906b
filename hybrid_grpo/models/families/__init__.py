"""One module per model family, named for its `model_type`.

A family is one function, `build_spec(config)`, from the Hugging Face config to a `ModelSpec`. Beside it, `REQUIRED`
lists the config.json values that a model must have to be accepted.
"""

from collections.abc import Sequence

from transformers import PreTrainedConfig

from hybrid_grpo.models.blocks import Attention, DenseMLP, Embedding, Experts, Head, Norm
from hybrid_grpo.models.spec import Layer, ModelSpec


def head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def build_llama_like(
    config: PreTrainedConfig,
    *,
    qkv_bias: bool = False,
    qk_norm: bool = False,
    mlps: Sequence[DenseMLP | Experts] | None = None,
) -> ModelSpec:
    """Build the spec of a model with Llama's structure and config keys.

    `mlps` has one block for each layer. By default, every layer has a dense MLP.
    """
    norm = Norm(config.rms_norm_eps)
    attention = Attention(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim(config),
        qkv_bias=qkv_bias,
        qk_norm=norm if qk_norm else None,
    )
    if mlps is None:
        mlps = [DenseMLP(config.intermediate_size)] * config.num_hidden_layers
    return ModelSpec(
        hidden=config.hidden_size,
        embedding=Embedding(config.vocab_size),
        layers=tuple(Layer(norm, attention, norm, mlp) for mlp in mlps),
        final_norm=norm,
        head=Head(config.vocab_size, tied=config.tie_word_embeddings),
    )
