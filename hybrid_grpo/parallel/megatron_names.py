"""Stock Megatron's layout of a model, and Transformer Engine's names. Nothing here imports Megatron."""

from collections import defaultdict

from hybrid_grpo.models.blocks import Split, TensorSpec
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.resharding.layout import Box, Layout, Shape, Shard
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes

# Transformer Engine fuses these norms into the next linear. Keys are name prefixes in a local layer, values in TE's.
FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}


def unfused(name: str) -> str:
    """Return a parameter's name in a local layer, given its name in a local or a Transformer Engine layer."""
    for own, fused in FUSED_NORMS.items():
        if name.startswith(fused):
            return own + name.removeprefix(fused)
    return name


def megatron_layout(spec: ModelSpec, vocab_rows: int, rank: int) -> Layout:
    """Return the layout of a stock, unsplit GPTModel.

    Its QKV rows are interleaved: for each KV head, the query heads, then the key, then the value.
    """
    fused: dict[str, list[TensorSpec]] = defaultdict(list)
    for tensor in spec.tensors:
        fused[tensor.megatron_name].append(tensor)
    shards: dict[str, tuple[Shard, ...]] = defaultdict(tuple)
    local_shapes: dict[str, Shape] = {}
    for name, parts in fused.items():
        splits, columns = {part.split for part in parts}, parts[0].shape[1:]
        groups = max(part.kv_heads for part in parts)
        row = 0
        for group in range(groups):
            for part in parts:
                rows = part.shape[0] // groups
                box = Box.whole(part.shape).along(0, group * rows, rows)
                shards[part.name] += (Shard(rank, box, name, (row, *[0] * len(columns))),)
                row += rows
        local_shapes[name] = (vocab_rows if Split.VOCAB in splits else row, *columns)
    return Layout(checkpoint_shapes(spec), dict(shards), {rank: local_shapes})
