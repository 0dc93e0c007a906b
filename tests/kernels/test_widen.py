import pytest
import torch

from hybrid_grpo_kernels.widen import widen

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "block"), [((256, 384), (128, 128)), ((37, 200), (1, 200))])
def test_every_fp8_value_is_scaled_and_rounded_once(shape, block, dtype, backend, device):
    weight = (torch.arange(shape[0] * shape[1]) % 257).to(torch.uint8).view(shape).view(torch.float8_e4m3fn)
    scales = torch.rand(shape[0] // block[0], shape[1] // block[1], generator=torch.Generator().manual_seed(0))
    expected = (weight.float() * torch.kron(scales, torch.ones(block))).to(dtype)
    found = widen(weight.to(device), scales.to(device), dtype, backend)
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_scales_of_another_matrix_are_refused():
    with pytest.raises(ValueError, match="don't fit"):
        widen(torch.zeros(4, 8, dtype=torch.float8_e4m3fn), torch.ones(3, 1), torch.float32)
