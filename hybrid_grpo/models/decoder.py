"""The table of tensors that dense Llama-like decoders have in common."""

from hybrid_grpo.models.architecture import EMBEDDING, HEAD, Dimensions, Split, TensorSpec


def decoder_tensors(dims: Dimensions, *, qkv_bias: bool = False, qk_norm: bool = False) -> list[TensorSpec]:
    last = dims.layers - 1
    table = [TensorSpec(EMBEDDING, (dims.vocab, dims.hidden), Split.VOCAB, 0, EMBEDDING)]
    for layer in range(dims.layers):
        prefix = f"model.layers.{layer}."
        table += [
            TensorSpec(prefix + name, shape, split, layer, prefix + (fused or name))
            for name, shape, split, fused in _layer(dims, qkv_bias, qk_norm)
        ]
    table.append(TensorSpec("model.norm.weight", (dims.hidden,), Split.NONE, last, "model.norm.weight"))
    if not dims.tied:
        table.append(TensorSpec(HEAD, (dims.vocab, dims.hidden), Split.VOCAB, last, HEAD))
    return table


def _layer(dims: Dimensions, qkv_bias: bool, qk_norm: bool) -> list[tuple[str, tuple[int, ...], Split, str | None]]:
    hidden, inner = dims.hidden, dims.intermediate
    query, key = dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
    rows: list[tuple[str, tuple[int, ...], Split, str | None]] = [
        ("input_layernorm.weight", (hidden,), Split.NONE, None),
        ("self_attn.q_proj.weight", (query, hidden), Split.ROWS, "self_attn.qkv_proj.weight"),
        ("self_attn.k_proj.weight", (key, hidden), Split.KV_HEADS, "self_attn.qkv_proj.weight"),
        ("self_attn.v_proj.weight", (key, hidden), Split.KV_HEADS, "self_attn.qkv_proj.weight"),
        ("self_attn.o_proj.weight", (hidden, query), Split.COLUMNS, None),
        ("post_attention_layernorm.weight", (hidden,), Split.NONE, None),
        ("mlp.gate_proj.weight", (inner, hidden), Split.ROWS, "mlp.gate_up_proj.weight"),
        ("mlp.up_proj.weight", (inner, hidden), Split.ROWS, "mlp.gate_up_proj.weight"),
        ("mlp.down_proj.weight", (hidden, inner), Split.COLUMNS, None),
    ]
    if qkv_bias:
        rows += [
            ("self_attn.q_proj.bias", (query,), Split.ROWS, "self_attn.qkv_proj.bias"),
            ("self_attn.k_proj.bias", (key,), Split.KV_HEADS, "self_attn.qkv_proj.bias"),
            ("self_attn.v_proj.bias", (key,), Split.KV_HEADS, "self_attn.qkv_proj.bias"),
        ]
    if qk_norm:
        rows += [
            ("self_attn.q_norm.weight", (dims.head_dim,), Split.NONE, None),
            ("self_attn.k_norm.weight", (dims.head_dim,), Split.NONE, None),
        ]
    return rows
