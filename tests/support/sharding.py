"""Tensor parallelism spelled out with torch.chunk, to check the layouts against."""

from math import prod

import torch

PADDING = -1.0
FUSED = {
    "q_proj": "qkv_proj",
    "k_proj": "qkv_proj",
    "v_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}


def numbered_checkpoint(architecture):
    """No two elements of the model are equal."""
    sizes = [prod(tensor.shape) for tensor in architecture.tensors]
    numbers = torch.arange(sum(sizes), dtype=torch.float32).split(sizes)
    return {tensor.name: part.view(tensor.shape) for tensor, part in zip(architecture.tensors, numbers, strict=True)}


def shard_by_hand(checkpoint, dims, shard_spec):
    """`checkpoint` is in the order of transformers' parameters: q before k before v, and gate before up."""
    held = {}
    for name, tensor in checkpoint.items():
        module = name.split(".")[-2]
        layer = int(name.split(".")[2]) if ".layers." in name else 0 if module == "embed_tokens" else dims.layers - 1
        if ".experts." in name:
            if layer in shard_spec.layers and (
                shard_spec.experts is None or int(name.split(".")[5]) in shard_spec.experts
            ):
                stack = f"model.layers.{layer}.mlp.experts.{FUSED.get(module, module)}"
                part = tensor if shard_spec.experts else _part(module, tensor, dims, shard_spec)
                held[stack] = torch.cat([held[stack], part]) if stack in held else part
            continue
        part = _part(module, tensor, dims, shard_spec)
        if layer in shard_spec.layers:
            local = name.replace(module, FUSED.get(module, module))
            held[local] = torch.cat([held[local], part]) if local in held else part
        if module == "embed_tokens" and dims.tied and shard_spec.separate_head:
            held["lm_head.weight"] = part
    return held


def _part(module, tensor, dims, shard_spec):
    if "norm" in module or module == "gate":
        return tensor
    if module in ("embed_tokens", "lm_head"):
        while len(tensor) % 64 or len(tensor) % shard_spec.tp_size:
            tensor = torch.cat([tensor, torch.full_like(tensor[:1], PADDING)])
    if module in ("k_proj", "v_proj") and shard_spec.tp_size > dims.kv_heads:
        heads = tensor.unflatten(0, (dims.kv_heads, -1))
        tensor = heads.repeat_interleave(shard_spec.tp_size // dims.kv_heads, dim=0).flatten(0, 1)
    return tensor.chunk(shard_spec.tp_size, dim=int(module in ("o_proj", "down_proj")))[shard_spec.tp_rank]
