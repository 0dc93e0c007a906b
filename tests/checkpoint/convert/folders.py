"""Runs the command in this process, and reads what it wrote."""

import torch
from safetensors.torch import load_file

from hybrid_grpo.cli.convert import run

TOKENS = torch.arange(3, 259, 15)[None]


def convert(source, target, *flags):
    run([str(word) for word in (source, target, *flags)])
    return target


def tensors_of(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_bits(found, expected):
    assert len(expected)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@torch.no_grad()
def logits_of(model):
    return model.eval()(TOKENS).logits
