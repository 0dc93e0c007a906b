"""Stock Megatron's names and layout for a model. Nothing here imports Megatron."""

from collections import defaultdict

from hybrid_grpo.models.spec import EMBEDDING, HEAD, Architecture, Split, TensorSpec
from hybrid_grpo.resharding.layout import Box, Layout, Shape, Shard
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes

# From Megatron's names to the layouts' local names.
OUTER_NAMES = {
    "embedding.word_embeddings.weight": EMBEDDING,
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": HEAD,
}
LAYER_NAMES = {
    "input_layernorm": "input_layernorm",
    "self_attention.linear_qkv": "self_attn.qkv_proj",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc1": "mlp.gate_up_proj",
    "mlp.linear_fc2": "mlp.down_proj",
    "mlp.router": "mlp.gate",
    "mlp.experts": "mlp.experts",
}
# Transformer Engine fuses these norms into the next linear: from the start of a name in a local layer to that in its.
FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
_MEGATRON_NAMES = {local: name for name, local in (OUTER_NAMES | LAYER_NAMES).items()}


def unfused(name: str) -> str:
    """From a parameter's name in a layer of either implementation, its name in a local one."""
    for own, fused in FUSED_NORMS.items():
        if name.startswith(fused):
            return own + name.removeprefix(fused)
    return name


def megatron_name(tensor: TensorSpec) -> str:
    """The parameter that holds it in an unsplit GPTModel with the local layer spec."""
    if tensor.fused_name in _MEGATRON_NAMES:
        return _MEGATRON_NAMES[tensor.fused_name]
    module, _, leaf = tensor.fused_name.removeprefix(f"model.layers.{tensor.layer}.").rpartition(".")
    if tensor.expert is not None:  # each is a dense layer's MLP; this is its key in a checkpoint
        linear = _MEGATRON_NAMES[f"mlp.{leaf}"].removeprefix("mlp.")
        return f"decoder.layers.{tensor.layer}.mlp.experts.experts.{tensor.expert}.{linear}.weight"
    return f"decoder.layers.{tensor.layer}.{_MEGATRON_NAMES[module]}.{leaf}"


def megatron_layout(architecture: Architecture, vocab_rows: int, rank: int) -> Layout:
    """An unsplit GPTModel. Its QKV rows are interleaved: for each KV head, its query heads, then its key and value."""
    fused: dict[str, list[TensorSpec]] = defaultdict(list)
    for tensor in architecture.tensors:
        fused[megatron_name(tensor)].append(tensor)
    shards: dict[str, tuple[Shard, ...]] = defaultdict(tuple)
    local_shapes: dict[str, Shape] = {}
    for name, parts in fused.items():
        splits, columns = {part.split for part in parts}, parts[0].shape[1:]
        groups = architecture.dims.kv_heads if Split.KV_HEADS in splits else 1
        row = 0
        for group in range(groups):
            for part in parts:
                rows = part.shape[0] // groups
                box = Box.whole(part.shape).along(0, group * rows, rows)
                shards[part.name] += (Shard(rank, box, name, (row, *[0] * len(columns))),)
                row += rows
        local_shapes[name] = (vocab_rows if Split.VOCAB in splits else row, *columns)
    return Layout(checkpoint_shapes(architecture), dict(shards), {rank: local_shapes})
