"""Tensor parallelism spelled out with torch.chunk, to check the layouts against."""

from math import prod

import torch

from hybrid_grpo.models.blocks import Embedding, Head, Norm
from hybrid_grpo.models.mixers import Attention
from hybrid_grpo.models.mlps import DenseMLP
from hybrid_grpo.models.spec import Layer, ModelSpec

PADDING = -1.0
FUSED = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}


def make_spec(
    layers, hidden, intermediate, heads, kv_heads, head_dim, vocab, tied, experts=None, qkv_bias=False, qk_norm=False
):
    """Return the spec of a model whose layers are all equal."""
    norm = Norm(1e-6)
    attention = Attention(heads, kv_heads, head_dim, qkv_bias, norm if qk_norm else None)
    layer = Layer(norm, attention, norm, experts or DenseMLP(intermediate))
    return ModelSpec(hidden, Embedding(vocab), (layer,) * layers, norm, Head(vocab, tied))


def numbered_checkpoint(spec):
    """No two elements of the model are equal."""
    sizes = [prod(tensor.shape) for tensor in spec.tensors]
    numbers = torch.arange(sum(sizes), dtype=torch.float32).split(sizes)
    return {tensor.name: part.view(tensor.shape) for tensor, part in zip(spec.tensors, numbers, strict=True)}


def shard_by_hand(checkpoint, spec, shard_spec):
    """`checkpoint` is in the order of transformers' parameters: q before k before v, and gate before up."""
    held, last_layer = {}, len(spec.layers) - 1
    for name, tensor in checkpoint.items():
        module = name.split(".")[-2]
        layer = int(name.split(".")[2]) if ".layers." in name else 0 if module == "embed_tokens" else last_layer
        if ".experts." in name:
            if layer in shard_spec.layers and (
                shard_spec.experts is None or int(name.split(".")[5]) in shard_spec.experts
            ):
                stack = f"model.layers.{layer}.mlp.experts.{FUSED.get(module, module)}"
                part = tensor if shard_spec.experts else _part(module, tensor, spec, shard_spec)
                held[stack] = torch.cat([held[stack], part]) if stack in held else part
            continue
        part = _part(module, tensor, spec, shard_spec)
        if layer in shard_spec.layers:
            local = name.replace(module, FUSED.get(module, module))
            held[local] = torch.cat([held[local], part]) if local in held else part
        if module == "embed_tokens" and spec.tied and shard_spec.separate_head:
            held["lm_head.weight"] = part
    return held


def _part(module, tensor, spec, shard_spec):
    if "norm" in module or module == "gate":
        return tensor
    if module in ("embed_tokens", "lm_head"):
        while len(tensor) % 64 or len(tensor) % shard_spec.tp_size:
            tensor = torch.cat([tensor, torch.full_like(tensor[:1], PADDING)])
    kv_heads = next(iter(spec.distinct_layers)).mixer.kv_heads
    if module in ("k_proj", "v_proj") and shard_spec.tp_size > kv_heads:
        heads = tensor.unflatten(0, (kv_heads, -1))
        tensor = heads.repeat_interleave(shard_spec.tp_size // kv_heads, dim=0).flatten(0, 1)
    return tensor.chunk(shard_spec.tp_size, dim=int(module in ("o_proj", "down_proj")))[shard_spec.tp_rank]
