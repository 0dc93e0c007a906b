"""The gated delta net with shared prompts gives what a loop over each sequence's tokens gives."""

import pytest
import torch

from tests.support.delta_net import relative_errors
from tests.support.ranks import in_fresh_process


@pytest.mark.parametrize(
    ("device", "dtype", "bound"),
    [("cpu", torch.float32, 1e-5), pytest.param("cuda", torch.bfloat16, 0.02, marks=pytest.mark.gpu)],
)
def test_the_output_and_the_gradients(device, dtype, bound):
    errors = in_fresh_process(relative_errors, device, dtype)
    print(errors)
    assert all(error < bound for error in errors.values()), errors
