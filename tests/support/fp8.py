"""Writes tiny block-FP8 checkpoints, and computes the values of FP8 models. It shares no code with the trainer."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import write_tiny_model

FP8 = torch.float8_e4m3fn
PROJECTION = re.compile(r"(_proj|in_proj_qkv|in_proj_z)(\.weight)?$")  # a stack of experts has no ".weight"
QUANTIZATION = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# Whole blocks at TP 2, and no square matrix of scales, which would hide a transposition.
SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "intermediate_size": 256}


def write_fp8_model(folder, family="qwen3", seed=0, **changes):
    """Like Qwen's -FP8 checkpoints, whose scales are in bfloat16. Each block has another magnitude."""
    experts = {"moe_intermediate_size": 256, "num_experts": 4} if family == "qwen3_moe" else {}
    write_tiny_model(folder, family, seed, **SIZES | {"num_hidden_layers": 2} | experts | changes)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(seed)
    for name in filter(PROJECTION.search, list(tensors)):
        blocks = tensors[name].unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        tensors[name] = (blocks / scales).view_as(tensors[name]).to(FP8)
        scales = scales[:, 0, :, 0]
        tensors[f"{name}_scale_inv"] = (
            scales * torch.empty_like(scales).uniform_(0.4, 1, generator=generator)
        ).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": QUANTIZATION}))
    return folder


def widened_tensors(folder):
    """A block-FP8 checkpoint's tensors in float32, with the scales multiplied in."""
    tensors = {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        tensors[name.removesuffix("_scale_inv")] *= torch.kron(tensors.pop(name), torch.ones(128, 128))
    return tensors


def round_rows(weight):
    """The values that --quant_method fp8 gives a projection."""
    scales = weight.abs().amax(-1, keepdim=True) / 448
    return (weight / scales).to(FP8).float() * scales
