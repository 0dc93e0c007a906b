"""vLLM must leave shared FP8 weights as they are, and a server must hold the trainer's kind of weights."""

import pytest
import torch

from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import unsharded_layout
from hybrid_grpo.rollout.server.protocol import comparable_config
from tests.support.fp8 import FP8
from tests.support.ranks import in_fresh_process
from tests.support.tiny import write_tiny_model

REWRITES = {
    "nothing": lambda weight, scales: None,
    "rows": lambda weight, scales: weight.copy_(weight.roll(1, 0)),
    "columns": lambda weight, scales: weight.copy_(weight.roll(8, 1)),
    "scales": lambda weight, scales: scales.log2_().ceil_().exp2_(),  # as DeepGEMM does
}


def noticed_rewrites():
    from hybrid_grpo.rollout.vllm.setup import import_vllm

    import_vllm()
    from hybrid_grpo.rollout.vllm.fp8 import checking_unchanged

    tensors = {"weight": torch.randn(16, 32).to(FP8), "weight_scale_inv": torch.rand(16, 1)}
    shapes, noticed = {name: tuple(tensor.shape) for name, tensor in tensors.items()}, []
    for name, rewrite in REWRITES.items():
        try:
            with checking_unchanged(Weights(unsharded_layout(shapes, {0: shapes}), 0, tensors)):
                rewrite(tensors["weight"].view(torch.uint8), tensors["weight_scale_inv"])
        except RuntimeError as error:
            noticed.append((name, str(error).split()[2]))
    return noticed


def test_a_rewrite_in_place_is_noticed():
    pytest.importorskip("vllm")
    expected = [("rows", "weight"), ("columns", "weight"), ("scales", "weight_scale_inv")]
    assert in_fresh_process(noticed_rewrites) == expected


def test_the_config_that_a_server_compares_shows_quant_method(tmp_path):
    source = ModelSource.open(str(write_tiny_model(tmp_path)))
    assert comparable_config(source) != comparable_config(source.quantized("fp8"))
