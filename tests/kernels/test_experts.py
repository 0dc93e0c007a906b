"""The experts' permutation, SwiGLU and sum, against a loop over the experts in float64."""

import pytest
import torch
import torch.nn.functional as F

from hybrid_grpo_kernels.experts import permute, sort_by_expert, unpermute, weighted_swiglu, zero_idle_experts

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str),
    pytest.mark.parametrize(
        ("backend", "device"),
        [("torch", "cpu"), ("triton", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.gpu)],
    ),
]
INNER = 1100  # a block and a part of one
CHOSEN = [[4, 1, 2], [2, 4, 5], [1, 2, 5]]  # experts 0, 3 and 6 are idle


@pytest.mark.parametrize("tokens", [3, 0])
def test_the_output_and_the_gradients_of_the_tokens_and_their_weights(backend, device, dtype, tokens):
    """Each expert multiplies its rows by its own power of two, so a row in the wrong group shows."""
    torch.manual_seed(0)
    chosen, factors = torch.tensor(CHOSEN, device=device)[:tokens], 2.0 ** -torch.arange(7, device=device)
    states = torch.randn(2 * INNER, tokens, dtype=dtype, device=device).T
    states[:1, :2] = torch.tensor([-400.0, 400.0])  # gates that overflow
    inputs = states.requires_grad_(), torch.rand(tokens, 3, device=device, requires_grad=True)
    upstream = torch.randn(INNER, tokens, dtype=dtype, device=device).T

    token_rows, ends = sort_by_expert(chosen, 7)
    rows, weights = permute(*inputs, token_rows, backend)
    factor_of_row = factors.repeat_interleave(ends.diff(prepend=ends.new_zeros(1))).to(dtype)
    found = unpermute(weighted_swiglu(rows * factor_of_row[:, None], weights, backend), token_rows, backend)

    exact = [each.detach().double().requires_grad_() for each in inputs]
    gate, up = (exact[0][:, None] * factors[chosen][..., None]).chunk(2, dim=-1)
    expected = (F.silu(gate) * up * exact[1][..., None]).sum(1)

    ours = found, *torch.autograd.grad(found, inputs, upstream)
    theirs = expected, *torch.autograd.grad(expected, exact, upstream.double())
    assert [each.dtype for each in ours] == [dtype, dtype, torch.float32]
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    torch.testing.assert_close([each.double() for each in ours], list(theirs), rtol=tolerance, atol=tolerance)


def test_only_the_matrices_of_experts_without_rows_are_zeroed(backend, device, dtype):
    matrices = torch.full((4, 31, INNER), torch.nan, dtype=dtype, device=device)  # more than a block for each program
    zero_idle_experts(matrices, torch.tensor([0, 2, 2, 3], dtype=torch.int32, device=device), backend)
    assert (matrices[::2] == 0).all() and matrices[1::2].isnan().all()
