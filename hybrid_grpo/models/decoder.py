"""The table of tensors that Llama-like decoders have in common, with one MLP in each layer or with experts."""

from typing import NamedTuple

from hybrid_grpo.models.spec import EMBEDDING, HEAD, Dimensions, Experts, Split, TensorSpec

# Within a layer. Each stack has its experts' rows one after the other, which engines view as [experts, rows, columns].
ROUTER, GATE_UP_STACK, DOWN_STACK = "mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


class _Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    split: Split
    fused: str | None = None
    expert: int | None = None


def decoder_tensors(dims: Dimensions, *, qkv_bias: bool = False, qk_norm: bool = False) -> list[TensorSpec]:
    last, rows = dims.layers - 1, _layer(dims, qkv_bias, qk_norm)
    table = [TensorSpec(EMBEDDING, (dims.vocab, dims.hidden), Split.VOCAB, 0, EMBEDDING)]
    for layer in range(dims.layers):
        prefix = f"model.layers.{layer}."
        table += [
            TensorSpec(prefix + name, shape, split, layer, prefix + (fused or name), expert)
            for name, shape, split, fused, expert in rows
        ]
    table.append(TensorSpec("model.norm.weight", (dims.hidden,), Split.NONE, last, "model.norm.weight"))
    if not dims.tied:
        table.append(TensorSpec(HEAD, (dims.vocab, dims.hidden), Split.VOCAB, last, HEAD))
    return table


def _layer(dims: Dimensions, qkv_bias: bool, qk_norm: bool) -> list[_Row]:
    hidden, query, key = dims.hidden, dims.heads * dims.head_dim, dims.kv_heads * dims.head_dim
    rows = [
        _Row("input_layernorm.weight", (hidden,), Split.NONE),
        _Row("self_attn.q_proj.weight", (query, hidden), Split.ROWS, "self_attn.qkv_proj.weight"),
        _Row("self_attn.k_proj.weight", (key, hidden), Split.KV_HEADS, "self_attn.qkv_proj.weight"),
        _Row("self_attn.v_proj.weight", (key, hidden), Split.KV_HEADS, "self_attn.qkv_proj.weight"),
        _Row("self_attn.o_proj.weight", (hidden, query), Split.COLUMNS),
        _Row("post_attention_layernorm.weight", (hidden,), Split.NONE),
        *(_mixture(hidden, dims.experts) if dims.experts else _mlp(hidden, dims.intermediate)),
    ]
    if qkv_bias:
        rows += [
            _Row("self_attn.q_proj.bias", (query,), Split.ROWS, "self_attn.qkv_proj.bias"),
            _Row("self_attn.k_proj.bias", (key,), Split.KV_HEADS, "self_attn.qkv_proj.bias"),
            _Row("self_attn.v_proj.bias", (key,), Split.KV_HEADS, "self_attn.qkv_proj.bias"),
        ]
    if qk_norm:
        rows += [
            _Row("self_attn.q_norm.weight", (dims.head_dim,), Split.NONE),
            _Row("self_attn.k_norm.weight", (dims.head_dim,), Split.NONE),
        ]
    return rows


def _mlp(hidden: int, inner: int) -> list[_Row]:
    return [
        _Row("mlp.gate_proj.weight", (inner, hidden), Split.ROWS, "mlp.gate_up_proj.weight"),
        _Row("mlp.up_proj.weight", (inner, hidden), Split.ROWS, "mlp.gate_up_proj.weight"),
        _Row("mlp.down_proj.weight", (hidden, inner), Split.COLUMNS),
    ]


def _mixture(hidden: int, experts: Experts) -> list[_Row]:
    stacks = GATE_UP_STACK, GATE_UP_STACK, DOWN_STACK
    return [
        _Row(ROUTER, (experts.count, hidden), Split.NONE),
        *(
            _Row(row.name.replace("mlp.", f"mlp.experts.{expert}."), row.shape, row.split, stack, expert)
            for expert in range(experts.count)
            for row, stack in zip(_mlp(hidden, experts.intermediate), stacks, strict=True)
        ),
    ]
