"""The memory of an FP8 model in the trainer."""

import pytest
import torch

from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.parallel.ddp import OverlappedDDP
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.model.layers import MicroBatchParams
from hybrid_grpo.parallel.model.lora import Adapters
from hybrid_grpo.parallel.packing import pack
from hybrid_grpo.resharding.safetensors_io import WeightFiles
from tests.parallel.test_float32_sums import start_grid
from tests.support.allocations import Allocations
from tests.support.fp8 import write_fp8_model
from tests.support.ranks import run_ranks
from tests.support.samples import sample
from tests.support.tiny import write_tiny_model


def peak_over_shard(world, folder):
    """Builds, loads and trains on a few tokens, so that nearly all memory is the weights and their buffers."""
    source, grid = ModelSource.open(str(folder)).quantized("fp8"), start_grid(world)
    files, packed = WeightFiles.open(folder, source.spec), pack([sample(0, [5], [1, 2], 1.0)], 1, world.device)
    with Allocations() as allocations:
        model = PackedGPT(source, grid, torch.bfloat16, recompute=False)
        files.load_into(model.weights, world, 2**28)
        adapters = Adapters(model, Lora.on(source.spec, 1, 1.0, ("q_proj",)), grid, seed=0)
        OverlappedDDP(model, grid)
        inputs = packed.tokens[None], packed.positions[None], None
        params, hidden = MicroBatchParams(packed, None), lambda *, hidden_states, **_: hidden_states
        model(*inputs, packed_seq_params=params, output_processor=hidden).sum().backward()
    assert all(factor.main_grad.any() for name, factor in adapters.weights.tensors.items() if "lora_B" in name)
    return allocations.peak / sum(tensor.nbytes for tensor in model.weights.tensors.values())


@pytest.mark.parametrize(
    ("write", "family"), [(write_fp8_model, "qwen3"), (write_fp8_model, "qwen3_moe"), (write_tiny_model, "qwen3")]
)
def test_a_ranks_weights_and_their_buffers_stay_near_its_fp8_shard(tmp_path, write, family):
    (ratio,) = run_ranks(1, peak_over_shard, write(tmp_path, family, num_hidden_layers=6))
    print(ratio)
    assert 1 < ratio < 1.3
