"""The ways to divide a model that `doctor` doesn't try, over NCCL."""

from importlib.machinery import PathFinder

import pytest

from hybrid_grpo.distributed.world import gpu_count
from tests.support.command import layout, train
from tests.support.replay import assert_replays
from tests.support.tiny import write_tiny_model

SMALL_ENGINE = {"vllm_enforce_eager": True, "vllm_kv_cache_gb": 0.25}
EP2 = {"expert_model_parallel_size": 2}
ENGINE = {"transformer_impl": "transformer_engine"}
LAYOUTS = {
    "pp2": ("qwen3", layout(2, pp=2)),
    "cp2": ("qwen3", layout(2, context_parallel_size=2)),
    "ep2-tp2": ("qwen3_moe", layout(2, tp=2, **EP2)),
    "ep2-vllm2-replayed": ("qwen3_moe", layout(2, vllm_tp=2, router_replay=True, **EP2, **SMALL_ENGINE)),
    "engine-lora-tp2-sp": ("qwen3", layout(2, tp=2, sequence_parallel=True, tuner_type="lora", **ENGINE)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_trains_as_plain_transformers_would(tmp_path, name):
    family, flags = LAYOUTS[name]
    if gpu_count() < 2:
        pytest.skip("needs two GPUs")
    if "transformer_impl" in flags and not PathFinder.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    assert_replays(train(write_tiny_model(tmp_path / "model", family), tmp_path, **flags))
