"""LoRA on an FP8 base in bfloat16, with vLLM's FP8 kernels: on the simulated GPU, and with `-m gpu` on a real one."""

import json

import pytest
import torch
from safetensors.torch import save_file

from hybrid_grpo.doctor.comparison import FP8_SAMPLER_LIMITS, LIMITS
from tests.simulated_gpu import runs
from tests.simulated_gpu.test_training import GRAPHS, LORA, assert_matches_transformers
from tests.support import command
from tests.support.fp8 import widened_tensors, write_fp8_model
from tests.support.tiny import write_tiny_model

# The interpreter's time goes with the sizes.
BLOCKS = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1, "hidden_size": 256}
ROWS = {"quant_method": "fp8"}
CASES = {
    "blocks": (write_fp8_model, "qwen3_moe", BLOCKS | {"moe_intermediate_size": 128}, GRAPHS),
    "rows": (write_tiny_model, "qwen2", {"num_hidden_layers": 2}, ROWS | GRAPHS),
    "rows-experts": (write_tiny_model, "qwen3_moe", {"num_hidden_layers": 1}, ROWS),
}


def assert_matches_the_widened_model(folder):
    config = json.loads((folder / "model/config.json").read_text())
    if config.pop("quantization_config", None):
        save_file(widened_tensors(folder / "model"), folder / "model/model.safetensors", {"format": "pt"})
        (folder / "model/config.json").write_text(json.dumps(config))
    assert_matches_transformers(folder / "run", LIMITS["bfloat16"] | FP8_SAMPLER_LIMITS)


@pytest.mark.simulated_gpu
@pytest.mark.parametrize("case", CASES)
def test_vllms_kernels_read_the_trainers_weights(tmp_path, case):
    write, family, sizes, flags = CASES[case]
    write(tmp_path / "model", family, **sizes)
    outcome, (counters,) = runs.train(tmp_path, **LORA, **flags)
    assert "one copy, shared" in outcome.output and "sampling_mode is token_truncate, because" in outcome.output
    assert counters["kernels"]["triton::widen_kernel"] and counters["kernels"]["_C::cutlass_scaled_mm"]
    assert_matches_the_widened_model(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_a_cuda_run_trains_as_plain_transformers_would(tmp_path, case):
    pytest.importorskip("vllm")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("vLLM's FP8 kernels need Ada, Hopper or later")
    write, family, sizes, flags = CASES[case]
    model = write(tmp_path / "model", family, **sizes)
    command.train(model, tmp_path, **runs.SMALL | LORA | flags | {"vllm_kv_cache_gb": 0.05})
    assert_matches_the_widened_model(tmp_path)


def use_an_a100():
    from tests.support.simulated_gpu import driver

    driver.CAPABILITY = (8, 0)


@pytest.mark.simulated_gpu
def test_a_gpu_without_fp8_is_refused(tmp_path):
    outcome, _ = runs.run(tmp_path, plant=use_an_a100, **LORA, **ROWS)
    assert outcome.status == 2 and "compute capability 8.9 or more" in outcome.output, outcome.output
    assert not (tmp_path / "run").exists()
