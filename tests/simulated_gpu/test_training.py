"""The whole `train` command on the GPU's code path, in bfloat16, against plain transformers in float32."""

import shutil
from pathlib import Path

import pytest

from hybrid_grpo.doctor.comparison import MISSED, NORM, SAMPLER, SAMPLER_MEAN, UPDATE, against_transformers
from tests.simulated_gpu.runs import NO_VLLM, train
from tests.support.command import read_lines

pytestmark = pytest.mark.simulated_gpu

# Log-probabilities are absolute errors. The others are shares of the gradient norm and of the update.
BOUNDS = {SAMPLER: 0.15, SAMPLER_MEAN: 0.04, MISSED: 0.1, NORM: 0.03, UPDATE: 0.1}
# Rounding sends a few tokens to another expert than float32 does.
EXPERT_BOUNDS = {SAMPLER: 0.3, SAMPLER_MEAN: 0.04, MISSED: 0.1, NORM: 0.03, UPDATE: 0.3}

LORA, GRAPHS = {"tuner_type": "lora"}, {"vllm_enforce_eager": False}
TP_2, VLLM_TP_2 = {"ranks": 2, "tensor_model_parallel_size": 2}, {"vllm_tensor_parallel_size": 2}
OWN_WEIGHTS = {"ranks": 2, "pipeline_model_parallel_size": 2, "vllm_tensor_parallel_size": 1}
CASES = {
    "dp": {"ranks": 2, **NO_VLLM},
    "cp": {"ranks": 2, "context_parallel_size": 2, "family": "qwen3", "flash_attention_version": 2, **NO_VLLM},
    "tp-without-sp": {**TP_2, "sequence_parallel": False, "gradient_checkpointing": True, **NO_VLLM},
    "pp-with-both-offloads": {**OWN_WEIGHTS, "offload_model": True, "offload_optimizer": True, "beta": 0.04},
    "ep-with-router-replay": {
        "ranks": 2,
        "family": "qwen3_moe",
        "expert_model_parallel_size": 2,
        "router_replay": True,
        **VLLM_TP_2,
    },
    "vllm-measures-its-cache": {"family": "qwen3", "vllm_kv_cache_gb": None, "vllm_gpu_memory_utilization": 0.0002},
}


def assert_matches_transformers(run, bounds=BOUNDS):
    errors = against_transformers(run)
    print(errors)
    assert {name: error for name, error in errors.items() if not error < bounds[name]} == {}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Like the demo: one rank tunes a tied Llama in full, and vLLM reads its weights through CUDA graphs."""
    folder = tmp_path_factory.mktemp("demo")
    outcome, (counters,) = train(folder, family="llama", tied=True, **GRAPHS)
    return folder, outcome.output, counters


def test_one_rank(demo):
    folder, _, counters = demo
    assert_matches_transformers(folder / "run")
    assert [line["sync/bytes"] for line in read_lines(folder / "run/logging.jsonl")] == [0, 0]
    assert counters["graphs"]["replayed"]
    for kernel in ("triton::merge_kernel", "_vllm_fa3_C::fwd", "triton::clipped_loss_kernel"):
        assert counters["kernels"][kernel]


def test_an_h100_trains_with_flash_attention_4_and_says_so(demo):
    _, output, counters = demo
    assert "The trainer's attention is FlashAttention-4." in output
    # Version 2 runs only in the check at start-up.
    assert counters["kernels"]["flash_attention_4::_flash_attn_bwd"] > 2
    assert counters["kernels"]["aten::_flash_attention_backward"] == 2


def test_vllms_start_shows_its_stages_as_plain_lines(demo):
    _, output, _ = demo
    stages = [line for line in output.splitlines() if line.startswith("vLLM")]
    assert ["load" in stages[0], "compil" in stages[1], "CUDA graphs" in stages[2]] == [True] * 3
    assert "%|" not in output  # a progress bar


def test_the_trainers_layers_and_loss_never_wait_for_the_host(demo):
    _, _, counters = demo
    files = {line.partition(":")[0] for line in counters["syncs"]}
    assert "hybrid_grpo/parallel/policy.py" in files  # it reads the metrics
    layers = {f"hybrid_grpo/parallel/model/{name}.py" for name in ("layers", "attention", "flash")}
    assert all((Path(__file__).parents[2] / file).exists() for file in layers)
    assert {file for file in files if file in layers or file.startswith("hybrid_grpo_kernels/")} == set()


def test_save_and_resume(demo, tmp_path):
    folder, _, _ = demo
    shutil.copytree(folder / "run", tmp_path / "unbroken")
    (tmp_path / "model").symlink_to(folder / "model")
    checkpoint = tmp_path / "unbroken/checkpoint-1"
    train(tmp_path, resume_from_checkpoint=checkpoint, **GRAPHS)
    for name in ("model.safetensors", "training_state/master/model.safetensors"):
        resumed, unbroken = (tmp_path / run / "checkpoint-2" / name for run in ("run", "unbroken"))
        assert resumed.read_bytes() == unbroken.read_bytes()
    shutil.copytree(tmp_path / "run/checkpoint-2", tmp_path / "unbroken/checkpoint-2", dirs_exist_ok=True)
    assert_matches_transformers(tmp_path / "unbroken")


def test_lora_with_tp_sp_and_vllm_tp_2(tmp_path):
    """The README's job."""
    outcome, counters = train(tmp_path, **LORA, **TP_2, **VLLM_TP_2, **GRAPHS, sequence_parallel=True, beta=0.04)
    assert "one copy, shared" in outcome.output
    assert_matches_transformers(tmp_path / "run")
    for rank in counters:
        assert rank["graphs"]["replayed"] and rank["kernels"]["triton::_lora_expand_kernel"]
        assert rank["collectives"]["c10d::_reduce_scatter_base_"]


@pytest.mark.parametrize("case", CASES)
def test_layout(tmp_path, case):
    outcome, counters = train(tmp_path, **CASES[case])
    assert outcome.output.count("The trainer's attention is") == 1
    assert not [line for rank in counters for line in rank["syncs"] if "pipeline_parallel/" in line]
    assert_matches_transformers(tmp_path / "run", EXPERT_BOUNDS if "moe" in CASES[case].get("family", "") else BOUNDS)


@pytest.mark.parametrize(("level", "flags"), [(0, {}), (1, OWN_WEIGHTS | LORA), (2, OWN_WEIGHTS | LORA | GRAPHS)])
def test_sleep_level(tmp_path, level, flags):
    """Level 1 with shared weights is the default of the other tests."""
    _, counters = train(tmp_path, sleep_level=level, **flags)
    assert_matches_transformers(tmp_path / "run")
    assert ("cuMemUnmap" in counters[0]["kernels"]) == (level > 0)
