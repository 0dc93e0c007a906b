"""The layout never changes the result: three-step runs equal plain transformers on the same completions."""

import json

import pytest

from tests.support.command import layout, train
from tests.support.replay import assert_replays
from tests.support.tiny import FAMILIES, write_tiny_model

TIED = {"tie_word_embeddings": True}
# name: (flags, changes to config.json). The models have three layers, so two stages are uneven.
LAYOUTS = {
    "one-rank": (layout(1), {}),
    "tp2-vllm1": (layout(2, tp=2, vllm_tp=1), {}),
    "tp2-sp-triton-tied": (layout(2, tp=2, sequence_parallel=True, loss_backend="triton"), TIED),
    "pp2-vllm2": (layout(2, pp=2, vllm_tp=2), {}),
    "dp2": (layout(2), {}),
    "tp2-pp2-vllm4": (layout(4, tp=2, pp=2, vllm_tp=4, sync_bucket_mb=0.03), {}),
    "pp2-dp2-tied": (layout(4, pp=2), TIED),
}
# Between them, these two have every kind of dense block: Qwen2's attention has biases, and Qwen3's has norms. Experts
# are in test_experts.py. A family that adds no kind of block runs on two layouts, which take both engines.
ON_EVERY_LAYOUT = ("qwen2", "qwen3")
TWO_LAYOUTS = ("tp2-sp-triton-tied", "pp2-vllm2")
QUICK = {("qwen3", name) for name in ("tp2-sp-triton-tied", "pp2-vllm2", "dp2")}
CASES = [
    pytest.param(family, name, marks=[pytest.mark.quick] if (family, name) in QUICK else [])
    for family in FAMILIES
    for name in (LAYOUTS if family in ON_EVERY_LAYOUT else TWO_LAYOUTS)
]
EDGES = {
    "one-kv-head-on-tp2-dp2-and-vllm2": ("qwen2", layout(4, tp=2, vllm_tp=2), {"num_key_value_heads": 1}),
    "two-kv-heads-on-tp4-sp": ("qwen3", layout(4, tp=4, sequence_parallel=True), {"num_key_value_heads": 2}),
    "a-vocabulary-shard-of-padding-alone": ("llama", layout(8, tp=8, max_steps=2), {"num_hidden_layers": 1}),
    "tp3-pads-beyond-vllm": (
        "qwen2",
        layout(3, tp=3, vllm_tp=1),
        {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96},
    ),
    "four-uneven-stages-tied": ("qwen3", layout(4, pp=4), TIED | {"num_hidden_layers": 6}),
    "tp2-pp2-dp2-sp-tied": ("qwen3", layout(8, tp=2, pp=2, sequence_parallel=True, max_steps=2), TIED),
    "ranks-with-nothing-to-do": ("llama", layout(4, num_generations=2, global_batch_size=2, vllm_tp=1), {}),
    "no-recompute-no-reference": ("qwen2", layout(2, pp=2, gradient_checkpointing=False, beta=0), {}),
    "more-rows-than-tokens": ("llama", layout(2, tp=2, vllm_tp=2, top_p=0.9, top_k=50), {"vocab_size": 601}),
}
# In config.json's older spelling; the other tests use the newer one.
ROPE_SCALINGS = [
    {"type": "linear", "factor": 3.0},
    {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    {
        "rope_type": "llama3",
        "factor": 5.0,
        "low_freq_factor": 2.0,
        "high_freq_factor": 6.0,
        "original_max_position_embeddings": 64,
    },
]


@pytest.mark.parametrize(("family", "name"), CASES)
def test_each_layout_trains_as_plain_transformers_would(tmp_path, name, family):
    flags, changes = LAYOUTS[name]
    assert_replays(train(write_tiny_model(tmp_path / "model", family, **changes), tmp_path, **flags))


@pytest.mark.parametrize("name", EDGES)
def test_awkward_shapes_train_as_plain_transformers_would(tmp_path, name):
    family, flags, changes = EDGES[name]
    assert_replays(train(write_tiny_model(tmp_path / "model", family, **changes), tmp_path, **flags))


@pytest.mark.parametrize("scaling", ROPE_SCALINGS, ids=["linear", "yarn", "llama3"])
def test_rope_follows_the_config(tmp_path, scaling):
    model = write_tiny_model(tmp_path / "model", "llama")
    config = json.loads((model / "config.json").read_text())
    del config["rope_parameters"]
    (model / "config.json").write_text(json.dumps(config | {"rope_theta": 333.0, "rope_scaling": scaling}))
    assert_replays(train(model, tmp_path, **layout(1, vllm_tp=1, max_steps=1)))


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cuda_run_trains_as_plain_transformers_would(tmp_path, family):
    model = write_tiny_model(tmp_path / "model", family, tie_word_embeddings=family == "qwen3")
    assert_replays(train(model, tmp_path, **layout(1)))


@pytest.mark.gpu
def test_a_cuda_run_with_vllm_and_its_graphs_trains_as_plain_transformers_would(tmp_path):
    pytest.importorskip("vllm")
    assert_replays(train(write_tiny_model(tmp_path / "model", "qwen3"), tmp_path, **layout(1, vllm_tp=1)))
