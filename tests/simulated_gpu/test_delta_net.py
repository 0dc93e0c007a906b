"""FLA's kernels for the convolution and the recurrence, under Triton's interpreter."""

import os

import pytest
import torch

from tests.rollout.harness import error_of
from tests.support.delta_net import relative_errors
from tests.support.simulated_gpu.launch import on_simulated_gpus

pytestmark = pytest.mark.simulated_gpu


def errors_and_counters(dtype):
    from tests.support.simulated_gpu.state import state

    return relative_errors("cuda", dtype), state.kernels


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)], ids=str)
def test_the_output_and_the_gradients_with_shared_prompts(dtype, bound):
    errors, kernels = on_simulated_gpus(errors_and_counters, dtype)
    print(errors)
    assert all(error < bound for error in errors.values()), errors
    assert kernels["triton::causal_conv1d_bwd_kernel"] == 1
    assert kernels["triton::chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64"] == 2  # prompts, then completions


def prepare_with_an_old_triton():
    from fla import utils

    from hybrid_grpo.parallel.model.delta_net import prepare_fla

    prepare_fla()
    utils.TRITON_ABOVE_3_7_1 = False
    return os.environ["FLA_TILELANG"], error_of(prepare_fla)


def test_fla_needs_no_nvcc_and_a_triton_that_it_refuses_is_an_error_at_start_up():
    tilelang, error = on_simulated_gpus(prepare_with_an_old_triton)
    assert tilelang == "0" and error.startswith("UserError") and "Install Triton 3.7.1" in error
