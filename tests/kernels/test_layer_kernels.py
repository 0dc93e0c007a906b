"""SwiGLU and the rotary embedding, against autograd in float64."""

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import rotate_half

from hybrid_grpo_kernels.rope import rotate
from hybrid_grpo_kernels.swiglu import swiglu

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str),
    pytest.mark.parametrize(
        ("backend", "device"),
        [("torch", "cpu"), ("triton", "cpu"), pytest.param("triton", "cuda", marks=pytest.mark.gpu)],
    ),
]


def assert_equal_with_gradient(function, plain, inputs):
    exact = inputs.double().requires_grad_()
    actual, expected = function(inputs.requires_grad_()), plain(exact)
    grad = torch.randn_like(actual.transpose(0, 1).contiguous()).transpose(0, 1)
    gradients = torch.autograd.grad(actual, inputs, grad)[0], torch.autograd.grad(expected, exact, grad.double())[0]
    tolerance = 1e-5 if inputs.dtype == torch.float32 else 2e-2
    for found, wanted in ((actual, expected), gradients):
        assert found.dtype == inputs.dtype
        torch.testing.assert_close(found.double(), wanted, rtol=tolerance, atol=tolerance)


def test_swiglu_over_a_block_and_a_part_of_one_with_gates_that_overflow(backend, device, dtype):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 2 * 1100, dtype=dtype, device=device)
    inputs[0, 0, :2] = torch.tensor([-200.0, 200.0])
    assert_equal_with_gradient(lambda x: swiglu(x, backend), lambda x: F.silu(x[..., :1100]) * x[..., 1100:], inputs)


def test_rotation_of_strided_heads_whose_number_and_width_fill_no_block(backend, device, dtype):
    torch.manual_seed(0)
    angles = 9 * torch.rand(5, 12, device=device)
    cos_sin = 1.2 * torch.cat([angles.cos(), angles.sin()], dim=-1)  # YaRN scales both
    cos, sin = (half.repeat(1, 2)[:, None].double() for half in cos_sin.chunk(2, dim=-1))
    assert_equal_with_gradient(
        lambda x: rotate(x[:, 2:21], cos_sin, backend),
        lambda x: (x * cos + rotate_half(x) * sin)[:, 2:21],
        torch.randn(5, 23, 24, dtype=dtype, device=device),
    )
