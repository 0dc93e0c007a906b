"""The tilings that GPUs use, run by the interpreter."""

import pytest
import torch
import triton
from triton.runtime.interpreter import InterpreterBuilder

from hybrid_grpo_kernels import softmax_triton, tuning
from hybrid_grpo_kernels.fused_loss import Head, token_stats
from hybrid_grpo_kernels.softmax import Softmax
from hybrid_grpo_kernels.softmax_triton import MERGED_TILES, TritonChunk
from hybrid_grpo_kernels.tuning import AMPERE, FLOAT32, HOPPER, PORTABLE, choose_tiling
from tests.kernels.reference import assert_accurate, dense_sweep, fused_sweep, inputs, off_policy_loss, relative_error
from tests.support.ranks import in_fresh_process

GRADIENT_TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 5e-5}


@pytest.fixture(
    params=[(HOPPER, torch.bfloat16), (HOPPER, torch.float16), (AMPERE, torch.bfloat16), (FLOAT32, torch.float32)],
    ids=["hopper-bf16", "hopper-fp16", "ampere-bf16", "fp32"],
)
def tiled(request, monkeypatch):
    """Bands are lowered, so that a few hundred tokens make a whole one and a part of another."""
    tiling, dtype = request.param
    monkeypatch.setattr(softmax_triton, "choose_tiling", lambda *_: tiling._replace(group=2))
    return tiling, dtype


def check(hidden, weight, targets, temperature=1.0):
    loss, head = off_policy_loss(hidden, weight, targets, temperature), Head(weight, None, temperature, "triton")
    actual = fused_sweep(hidden, head, targets, loss)
    expected = dense_sweep(hidden, weight, targets, loss, temperature)
    assert_accurate(actual, expected, GRADIENT_TOLERANCES[hidden.dtype], tolerance=1e-4)
    stats = token_stats(hidden, head, targets)
    assert torch.equal(stats.logprobs, actual["logprobs"]) and torch.equal(stats.entropy, actual["entropy"])


def test_tiles_that_are_ragged_in_every_dimension(tiled):
    tiling, dtype = tiled
    hidden, weight, targets = inputs(
        2 * tiling.tokens + 3, 70 if tiling.depth == 64 else 50, tiling.columns + 37, dtype
    )
    targets[:4] = torch.tensor([0, tiling.columns - 1, tiling.columns, len(weight) - 1])
    check(hidden, weight, targets, 0.7)


def test_whole_tiles_of_which_one_holds_no_target(tiled):
    tiling, dtype = tiled
    hidden, weight, targets = inputs(tiling.tokens, 128, 2 * tiling.columns, dtype)
    check(hidden, weight, targets % tiling.columns + tiling.columns)


def test_logits_of_plus_and_minus_100(tiled):
    tiling, dtype = tiled
    hidden, weight, targets = inputs(9, 64, tiling.columns + 5, dtype)
    # Rows lie wholly at +100 or -100, or have one tile at each. A missing column, taken as 0, would swamp some.
    hidden[:, :2] = 100 * torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]]).repeat(3, 1)[:9]
    weight[:, :2] = 1
    weight[tiling.columns :, 1] = -1
    check(hidden, weight, targets)


@pytest.mark.parametrize("layout", ["every other row", "transposed", "off a 16-byte boundary"])
def test_inputs_that_wide_loads_cannot_read(tiled, layout):
    scatter = {
        "every other row": lambda matrix: matrix.repeat_interleave(2, 0)[::2],
        "transposed": lambda matrix: matrix.T.contiguous().T,
        "off a 16-byte boundary": lambda matrix: torch.cat([matrix[0, :1], matrix.flatten()])[1:].view_as(matrix),
    }[layout]
    hidden, weight, targets = inputs(7, 64, 37, tiled[1])
    check(scatter(hidden), scatter(weight), targets)


def test_more_tiles_than_are_merged_at_once(monkeypatch):
    monkeypatch.setattr(softmax_triton, "choose_tiling", lambda *_: PORTABLE._replace(tokens=16, columns=16))
    hidden, weight, targets = inputs(3, 64, 16 * MERGED_TILES + 20)
    hidden[:, 0], weight[:, 0] = torch.tensor([1, -1, 0]), torch.linspace(0, 9, len(weight))  # rising and falling peaks
    check(hidden, weight, targets)


def test_a_confident_tokens_gradient_survives_16_bits():
    weight, hidden = torch.eye(64).bfloat16(), torch.zeros(2, 64).bfloat16()
    hidden[:, 5] = 11  # The target has all but a thousandth of the probability.
    check(hidden, weight, torch.tensor([5, 5]))


@pytest.mark.parametrize(("capability", "expected"), [((8, 0), AMPERE), ((9, 0), HOPPER), ((12, 0), PORTABLE)])
def test_the_card_and_the_dtype_choose_the_tiling(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_tiling(torch.device("cuda"), torch.bfloat16) == expected
    assert choose_tiling(torch.device("cuda"), torch.float32) == FLOAT32


def test_every_tiling_keeps_the_bounds_that_the_memory_estimate_assumes():
    for tiling in (*tuning.BY_CAPABILITY.values(), PORTABLE, FLOAT32):
        assert tuning.MIN_COLUMNS <= tiling.columns <= tuning.MAX_COLUMNS and tuning.MAX_DEPTH % tiling.depth == 0


def last_tile_error(tokens, hidden_size, rows):
    """Runs each kernel's last program alone. Only the pages that it touches take memory."""
    launch, set_index = softmax_triton.launch, InterpreterBuilder.set_grid_idx

    def launch_last(kernel, grid, *arguments, **options):
        def become_last(builder, *_):
            builder.set_grid_dim(*(*grid, 1, 1)[:3])
            set_index(builder, *(size - 1 for size in builder.grid_dim))

        InterpreterBuilder.set_grid_idx = become_last
        launch(kernel, (1,), *arguments, **options)

    softmax_triton.launch = launch_last
    hidden, weight = (torch.empty(count, hidden_size, dtype=torch.bfloat16) for count in (tokens, rows))
    hidden[-128:], weight[-128:], _ = inputs(128, hidden_size, 128)
    chunk = TritonChunk(hidden, weight, torch.full((tokens,), -1), 1.0, True, PORTABLE)
    zeros = torch.zeros(tokens)
    grad = chunk.logits_grad(Softmax(zeros, zeros, zeros), zeros - 1, 0.0)
    count = softmax_triton.BLOCK_TOKENS
    return relative_error(grad[-count:, -128:], (hidden[-count:].double() @ weight[-128:].double().T).exp())


@pytest.mark.parametrize(
    "shape", [(triton.cdiv(2**31, 128 * 152_064) * 128 + 128, 64, 152_064), (128, 8192, 2**18 + 128)], ids=str
)
def test_offsets_past_2_to_the_31(shape):
    assert in_fresh_process(last_tile_error, *shape) < 5e-3  # A wrapped offset may end that process.
