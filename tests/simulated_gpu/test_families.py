"""The families with kernels of their own, in the whole `train` command on the GPU's code path."""

import pytest

from tests.simulated_gpu.runs import train
from tests.simulated_gpu.test_training import GRAPHS, LORA, TP_2, VLLM_TP_2, assert_matches_transformers
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.simulated_gpu

RECURRENT_KERNELS = (
    "causal_conv1d_bwd_kernel",  # FLA's, in the trainer
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64",
    "_gemma_add_rms_norm_quant_kernel",  # only vLLM's NVIDIA class has this one
    "_causal_conv1d_update_kernel",
    "_copy_runs_kernel",  # a completion starts from a copy of its prompt's cached state
)


def write_qwen3_5(folder, tp):
    """The interpreter's time goes with the number of heads."""
    heads = {"num_attention_heads": 2 * tp, "num_key_value_heads": tp}
    heads |= {"linear_num_key_heads": tp, "linear_num_value_heads": 2 * tp}
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 16, "num_hidden_layers": 2}
    write_tiny_model(folder / "model", "qwen3_5", layer_types=["linear_attention", "full_attention"], **heads, **sizes)


def test_qwen3_5_in_full_with_cuda_graphs(tmp_path):
    write_qwen3_5(tmp_path, tp=1)
    outcome, (counters,) = train(tmp_path, **GRAPHS)
    assert "one copy, shared" in outcome.output and counters["graphs"]["replayed"]
    assert_matches_transformers(tmp_path / "run")
    assert [name for name in RECURRENT_KERNELS if f"triton::{name}" not in counters["kernels"]] == []


def forbid_flashinfers_all_reduce():
    from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm

    fused_allreduce_gemma_rms_norm.get_fi_ar_workspace = lambda **_: pytest.fail("this would need nvcc")


def test_qwen3_5_with_lora_tp_and_sp(tmp_path):
    write_qwen3_5(tmp_path, tp=2)
    flags = LORA | TP_2 | VLLM_TP_2
    outcome, _ = train(tmp_path, plant=forbid_flashinfers_all_reduce, sequence_parallel=True, **flags)
    assert "one copy, shared" in outcome.output
    assert_matches_transformers(tmp_path / "run")


def test_gemma3_in_full_with_cuda_graphs(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    write_tiny_model(tmp_path / "model", "gemma3", tie_word_embeddings=True, **layers)
    outcome, (counters,) = train(tmp_path, **GRAPHS)
    assert "one copy, shared" in outcome.output and counters["graphs"]["replayed"]
    assert_matches_transformers(tmp_path / "run")
