import pytest
import torch

from hybrid_grpo.parallel.model.moe import grouped_linear


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("counts", [[3, 1, 17, 8], [0, 5, 0, 2], [0, 0, 0, 0]], ids=["all", "some", "none"])
def test_it_equals_a_loop_over_the_experts_even_where_some_have_no_rows(device, dtype, counts):
    generator = torch.Generator().manual_seed(0)
    # Small whole numbers, so that bfloat16 is exact.
    rows, stack, upstream = (
        torch.randint(-2, 3, shape, generator=generator).to(device, dtype).requires_grad_()
        for shape in [(sum(counts), 16), (4 * 24, 16), (sum(counts), 24)]
    )
    expected = torch.cat([part @ matrix.T for part, matrix in zip(rows.split(counts), stack.chunk(4), strict=True)])
    found = grouped_linear(rows, stack, torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32))
    results = [(output, *torch.autograd.grad(output, (rows, stack), upstream)) for output in (found, expected)]
    torch.testing.assert_close(*results, atol=0, rtol=0)
