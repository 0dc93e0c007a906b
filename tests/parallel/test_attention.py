import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from hybrid_grpo.parallel import cpu_shim
from hybrid_grpo.parallel.context_parallel import Segment, plan_attention, plan_window_attention, zigzag_split
from hybrid_grpo.parallel.model import attention
from hybrid_grpo.parallel.model.attention import packed_attention
from hybrid_grpo.parallel.model.flash import CpuFlash, MemoryEfficient, Result, VariableLengthFlash
from hybrid_grpo_kernels.merge import merge_attention
from tests.support.ranks import run_ranks

SEGMENTS = [Segment(70), Segment(1, 0), Segment(147, 0), Segment(33, 0), Segment(1), Segment(9, 4), Segment(3)]
LENGTH = sum(segment.length for segment in SEGMENTS)
GPU = pytest.mark.gpu
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}


def visible(segments):
    owner = torch.tensor([i for i, segment in enumerate(segments) for _ in range(segment.length)])
    parent = torch.tensor([-1 if segment.parent is None else segment.parent for segment in segments])[owner]
    return ((owner[:, None] == owner) | (parent[:, None] == owner)).tril()


def dense_attention(query, key, value, segments):
    heads_first = (x.transpose(0, 1) for x in (query, key, value))
    mask = visible(segments).to(query.device)
    return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(0, 1)


def pattern_of(segments, device, rank=0, ranks=1):
    return plan_attention(segments, zigzag_split(segments, ranks), rank, torch.device(device))


def gathered_order(ranks):
    """For each place in the gathered row, the token of the row that is there."""
    return torch.tensor([place for places in zigzag_split(SEGMENTS, ranks).places for place in places]).argsort()


def random_inputs(length, width, device, dtype):
    torch.manual_seed(0)
    return torch.randn(length, 12, width, device=device).to(dtype), torch.randn(length, 8, width, device=device)


def output_and_gradients(attend, mixed, upstream, *options):
    mixed = mixed.clone().requires_grad_()
    output = attend(*mixed.split([8, 2, 2], dim=1), *options)  # strided, as in the model
    output.backward(upstream.to(output.dtype))
    return [output.detach().float(), *mixed.grad.float().split([8, 2, 2], dim=1)]


def worst_error(found, expected):
    return max(float((one - wanted).norm() / wanted.norm()) for one, wanted in zip(found, expected, strict=True))


@DEVICES
@DTYPES
@pytest.mark.parametrize(
    ("segments", "width"),
    [(SEGMENTS, 64), (SEGMENTS, 100), (SEGMENTS, 128), ([Segment(5), Segment(1, 0), Segment(1), Segment(1, 2)], 16)],
    ids=["64", "100", "128", "one-query-a-block"],
)
def test_output_and_gradients_equal_masked_float32_attention(device, dtype, segments, width):
    mixed, upstream = random_inputs(sum(segment.length for segment in segments), width, device, dtype)
    found = output_and_gradients(packed_attention, mixed, upstream, pattern_of(segments, device))
    assert (
        worst_error(found, output_and_gradients(dense_attention, mixed.float(), upstream, segments)) < TOLERANCES[dtype]
    )


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 88])
def test_the_blocks_that_a_gpu_is_given_cover_the_mask_exactly_once(ranks):
    counts, part = torch.zeros(LENGTH, LENGTH), LENGTH // ranks
    for rank in range(ranks):
        found, own = pattern_of(SEGMENTS, "cpu", rank, ranks), torch.arange(part)
        launches = [(own, own + rank * part, found.causal), *(vars(launch).values() for launch in found.prefix)]
        assert len(launches) <= (2 if ranks == 1 else 4)
        for queries, keys, blocks in launches:
            assert len(queries.unique()) == len(queries) == blocks.cu_seqlens_q[-1]
            assert len(keys.unique()) == len(keys) == blocks.cu_seqlens_k[-1]
            runs = queries.split(blocks.cu_seqlens_q.diff().tolist()), keys.split(blocks.cu_seqlens_k.diff().tolist())
            for rows, columns in zip(*runs, strict=True):
                block = torch.ones(len(rows), len(columns))
                assert block.numel() and (len(rows) == len(columns) or not blocks.is_causal)
                counts[rows[:, None] + rank * part, columns] += block.tril() if blocks.is_causal else block
    order = gathered_order(ranks)
    assert torch.equal(counts, visible(SEGMENTS)[order][:, order].float())


def visible_in_window(window):
    firsts = [0 if segment.parent is None else SEGMENTS[segment.parent].length for segment in SEGMENTS]
    positions = torch.cat([first + torch.arange(each.length) for first, each in zip(firsts, SEGMENTS, strict=True)])
    return visible(SEGMENTS) & (positions[:, None] - positions < window)


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("window", [1, 2, 5, 33, 70, 71, 100, 216, 217])
def test_the_blocks_of_a_sliding_window_cover_its_mask_exactly_once(ranks, window):
    counts, part = torch.zeros(LENGTH, LENGTH), LENGTH // ranks
    for rank in range(ranks):
        found, own = (
            plan_window_attention(SEGMENTS, zigzag_split(SEGMENTS, ranks), rank, window, "cpu"),
            torch.arange(part),
        )
        for queries, keys, blocks in [
            (own, own + rank * part, found.causal),
            *(vars(call).values() for call in found.prefix),
        ]:
            assert len(queries.unique()) == len(queries)
            for rows, columns in zip(queries.split(blocks.query_lengths), keys.split(blocks.key_lengths), strict=True):
                block = torch.ones(len(rows), len(columns))
                assert block.numel() and (len(rows) == len(columns) or not blocks.is_causal)
                counts[rows[:, None] + rank * part, columns] += block.tril() if blocks.is_causal else block
    order = gathered_order(ranks)
    assert torch.equal(counts, visible_in_window(window)[order][:, order].float())


@DEVICES
@DTYPES
@pytest.mark.parametrize("window", [5, 100])
def test_a_sliding_window_equals_masked_float32_attention(device, dtype, window):
    """On a GPU, the two dtypes take the two kernels."""

    def masked(*inputs):
        mask = visible_in_window(window).to(device)
        return F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in inputs), mask, enable_gqa=True).transpose(
            0, 1
        )

    mixed, upstream = random_inputs(LENGTH, 64, device, dtype)
    plan = plan_window_attention(SEGMENTS, zigzag_split(SEGMENTS, 1), 0, window, torch.device(device))
    found = output_and_gradients(packed_attention, mixed, upstream, plan)
    assert worst_error(found, output_and_gradients(masked, mixed.float(), upstream)) < TOLERANCES[dtype]


def error_of_a_part(world):
    cpu_shim.install()
    own = gathered_order(world.size).chunk(world.size)[world.rank]
    mixed, upstream = random_inputs(LENGTH, 16, "cpu", torch.float32)
    expected = [whole[own] for whole in output_and_gradients(dense_attention, mixed, upstream, SEGMENTS)]
    options, saved = (pattern_of(SEGMENTS, "cpu", world.rank, world.size), dist.group.WORLD), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        found = output_and_gradients(packed_attention, mixed[own], upstream[own], *options)
    return worst_error(found, expected), max(max(shape) for shape in saved)


def test_ranks_that_share_a_row_get_their_parts_of_its_result_and_keep_only_their_own_tokens():
    assert run_ranks(3, error_of_a_part) == [(pytest.approx(0, abs=1e-5), LENGTH // 3)] * 3


def test_a_head_that_attends_mostly_to_the_prompt_is_as_exact_as_any_other():
    """The prompt's values are small, as an attention sink's are, so the rest of the weight decides the output."""
    segments, prompt = [Segment(69), Segment(153, 0)], slice(69)
    mixed, upstream = random_inputs(69 + 153, 64, "cpu", torch.float32)
    mixed[:, :8, 0], mixed[:, 8:10, 0], mixed[prompt, 8:10, 0] = 8, 0, 6
    mixed[prompt, 10:] *= 0.002
    mixed = mixed.bfloat16()
    found = output_and_gradients(packed_attention, mixed, upstream, pattern_of(segments, "cpu"))[0]
    expected = output_and_gradients(dense_attention, mixed.float(), upstream, segments)[0]
    assert ((found - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.008


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 128), (torch.bfloat16, 24), (torch.float32, 104)])
@DEVICES
def test_the_merge_kernel_equals_a_softmax_over_both_sets_of_keys(device, dtype, width):
    torch.manual_seed(0)
    queries, heads = torch.randperm(29, device=device)[:17], 3
    output, more = (torch.randn(count, heads, width, device=device).to(dtype) for count in (29, 17))
    lse, more_lse = (30 * torch.randn(heads, count, device=device) + 200 for count in (29, 17))  # exp() would overflow
    both = torch.stack([lse[:, queries].T, more_lse.T]).double()
    expected, expected_lse = output.double(), lse.clone()
    expected[queries] = (both.softmax(0)[..., None] * torch.stack([output[queries], more])).sum(0)
    expected_lse[:, queries] = both.logsumexp(0).T.float()
    merge_attention(output, lse, queries, more, more_lse, "triton")
    torch.testing.assert_close(output, expected.to(dtype))
    torch.testing.assert_close(lse, expected_lse)


class Widened(CpuFlash):
    """The bfloat16 kernel, for float32 tensors. Around it, nothing is rounded to bfloat16."""

    def forward(self, q, k, v, *options):
        output, lse = super().forward(q.bfloat16(), k.bfloat16(), v.bfloat16(), *options)
        return Result(output.float(), lse)

    def backward(self, upstream, q, k, v, whole, *options):
        narrow = (x.bfloat16() for x in (upstream, q, k, v))
        return [x.float() for x in super().backward(*narrow, Result(whole.output.bfloat16(), whole.lse), *options)]


def values_rounded_twice(world):
    cpu_shim.install()
    own = gathered_order(world.size).chunk(world.size)[world.rank]
    mixed, upstream = (x[own] for x in random_inputs(LENGTH, 16, "cpu", torch.bfloat16))
    options = pattern_of(SEGMENTS, "cpu", world.rank, world.size), dist.group.WORLD
    found = output_and_gradients(packed_attention, mixed, upstream, *options)
    attention.choose_kernel = lambda query: Widened()
    expected = output_and_gradients(packed_attention, mixed.float(), upstream, *options)
    return [int((one != wanted.bfloat16()).sum()) for one, wanted in zip(found, expected, strict=True)]


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_parts_of_the_output_and_of_each_gradient_are_added_in_float32_and_rounded_once(ranks):
    assert run_ranks(ranks, values_rounded_twice) == [[0] * 4] * ranks


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += "attention" in operator.name()
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("kernel", "dtype", "launches"),
    [(VariableLengthFlash, torch.bfloat16, 2), (MemoryEfficient, torch.float32, len(SEGMENTS) + 2)],
)
def test_a_gpus_operators_accept_the_calls_on_tensors_without_data(monkeypatch, kernel, dtype, launches):
    monkeypatch.setattr(attention, "choose_kernel", lambda query: kernel())
    mixed, upstream = random_inputs(LENGTH, 64, "meta", dtype)
    with Launches() as seen:
        found = output_and_gradients(packed_attention, mixed, upstream, pattern_of(SEGMENTS, "meta"))
    assert [x.shape for x in found] == [(LENGTH, heads, 64) for heads in (8, 8, 2, 2)]
    assert seen.count == 2 * launches  # forward and backward


@GPU
@DTYPES
def test_no_score_matrix_or_mask_is_built_on_a_gpu(dtype):
    half = 32768
    query, key, value = (
        torch.randn(2 * half, n, 64, device="cuda", dtype=dtype, requires_grad=True) for n in (2, 1, 1)
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    packed_attention(query, key, value, pattern_of([Segment(half), Segment(half, 0)], "cuda")).square().sum().backward()
    assert torch.cuda.max_memory_allocated() - before < half * half  # one byte for each pair in one segment
