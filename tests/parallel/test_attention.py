import pytest
import torch
import torch.nn.functional as F

from hybrid_grpo.parallel.attention import packed_attention
from hybrid_grpo.parallel.packing import Segment

SEGMENTS = [Segment(70), Segment(1, 0), Segment(150, 0), Segment(33, 0), Segment(1), Segment(9, 4), Segment(3)]
GPU = pytest.mark.gpu


def dense_attention(query, key, value, segments):
    owner = torch.tensor([i for i, segment in enumerate(segments) for _ in range(segment.length)])
    parent = torch.tensor([-1 if segment.parent is None else segment.parent for segment in segments])[owner]
    visible = ((owner[:, None] == owner) | (parent[:, None] == owner)).tril().to(query.device)
    heads_first = (x.transpose(0, 1) for x in (query, key, value))
    return F.scaled_dot_product_attention(*heads_first, visible, enable_gqa=True).transpose(0, 1)


def output_and_gradients(attention, mixed, upstream):
    mixed = mixed.clone().requires_grad_()
    output = attention(*mixed.split([8, 2, 2], dim=1), SEGMENTS)  # strided, as in the model
    output.backward(upstream.to(output.dtype))
    return [output.detach().float(), *mixed.grad.float().split([8, 2, 2], dim=1)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)], ids=["fp32", "bf16"])
def test_output_and_gradients_equal_masked_float32_attention(device, dtype, tolerance):
    torch.manual_seed(0)
    length = sum(segment.length for segment in SEGMENTS)
    mixed, upstream = torch.randn(length, 12, 64, device=device).to(dtype), torch.randn(length, 8, 64, device=device)
    expected = output_and_gradients(dense_attention, mixed.float(), upstream)
    for found, wanted in zip(output_and_gradients(packed_attention, mixed, upstream), expected, strict=True):
        assert (found - wanted).norm() / wanted.norm() < tolerance


@GPU
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_no_score_matrix_or_mask_is_built_on_a_gpu(dtype):
    half = 32768
    query, key, value = (
        torch.randn(2 * half, n, 64, device="cuda", dtype=dtype, requires_grad=True) for n in (2, 1, 1)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    packed_attention(query, key, value, [Segment(half), Segment(half, 0)]).square().sum().backward()
    assert torch.cuda.max_memory_allocated() - before < half * half  # one byte for each pair in one segment
