"""What a CPU can't show: compiled arithmetic, cuBLAS with fp32 outputs, real memory and host syncs."""

import pytest
import torch

from hybrid_grpo_kernels import token_logprobs
from hybrid_grpo_kernels.fused_loss import Head, VocabShard, coupled_linear_loss, fused_linear_loss, token_stats
from hybrid_grpo_kernels.objectives import ClippedLoss
from hybrid_grpo_kernels.tuning import scratch_bytes
from tests.kernels.reference import (
    assert_accurate,
    both_backends,
    dense_stats,
    dense_sweep,
    fused_sweep,
    inputs,
    off_policy_loss,
    relative_error,
)

pytestmark = pytest.mark.gpu

VOCABULARY = 151_936


def on_policy_loss(weights):
    return ClippedLoss(torch.ones_like(weights), weights, None, None, 0.2, 0.2, 0.0)


@both_backends
@pytest.mark.parametrize("valid", [VOCABULARY, 151_665])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 5e-3), (torch.float16, 2e-3), (torch.float32, 1e-4)])
def test_matches_float64_at_a_real_vocabulary(backend, valid, dtype, tolerance):
    hidden, weight, targets = inputs(513, 896, VOCABULARY, dtype, "cuda")
    targets = targets % valid
    loss = off_policy_loss(hidden, weight[:valid], targets, 0.7)
    actual = fused_sweep(hidden, Head(weight, VocabShard(0, valid, None), 0.7, backend, 256), targets, loss)
    assert not actual["weight_grad"][valid:].any()
    actual["weight_grad"] = actual["weight_grad"][:valid]
    assert_accurate(actual, dense_sweep(hidden, weight[:valid], targets, loss, 0.7), tolerance)


@pytest.mark.parametrize(("hidden_size", "rows"), [(8192, 19_008), (3584, 152_064), (100, 50_257), (64, 37)])
def test_matches_float64_over_several_bands_of_tiles(hidden_size, rows):
    hidden, weight, targets = inputs(2200, hidden_size, rows, torch.bfloat16, "cuda")
    loss = off_policy_loss(hidden, weight, targets)
    assert_accurate(fused_sweep(hidden, Head(weight), targets, loss), dense_sweep(hidden, weight, targets, loss), 5e-3)


@pytest.mark.parametrize("trainable", [True, False])
def test_token_logprobs_differentiates_strided_bf16_inputs(trainable):
    hidden, weight, targets = inputs(600, 896, VOCABULARY, torch.bfloat16, "cuda")
    leaves = [hidden.requires_grad_(), weight.requires_grad_()] if trainable else [hidden.requires_grad_()]
    upstream = torch.linspace(-2, 3, 300, device="cuda")
    actual = torch.autograd.grad(token_logprobs(hidden[::2], weight, targets[::2]), leaves, upstream)
    expected = torch.autograd.grad(dense_stats(hidden[::2], weight, targets[::2])[0], leaves, upstream.double())
    assert all(relative_error(grad, dense.double()) < 6e-3 for grad, dense in zip(actual, expected, strict=True))


def test_a_chunk_of_more_than_2_to_the_31_logits():
    tokens, tail = 2**31 // VOCABULARY + 64, slice(-128, None)
    hidden, weight, targets = inputs(tokens, 64, VOCABULARY, torch.bfloat16, "cuda")
    weights = torch.zeros(tokens, device="cuda")
    weights[tail] = 1
    actual = fused_sweep(hidden, Head(weight, chunk_tokens=tokens), targets, on_policy_loss(weights))
    actual = {name: output if name == "weight_grad" else output[tail] for name, output in actual.items()}
    assert_accurate(actual, dense_sweep(hidden[tail], weight, targets[tail], on_policy_loss(weights[tail])), 5e-3)


@both_backends
def test_repeats_bit_for_bit_without_a_host_sync(backend):
    hidden, weight, targets = inputs(600, 896, VOCABULARY, torch.bfloat16, "cuda")
    head, loss = Head(weight, backend=backend, chunk_tokens=256), off_policy_loss(hidden, weight, targets)
    first = fused_sweep(hidden, head, targets, loss)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second, stats = fused_sweep(hidden, head, targets, loss), token_stats(hidden, head, targets)
        coupled = coupled_linear_loss(hidden, head, targets, loss, None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert torch.equal(stats.logprobs, first["logprobs"]) and torch.equal(coupled.losses, first["losses"])


@both_backends
@pytest.mark.parametrize("gradients", [True, False])
def test_scratch_bytes_is_a_close_upper_bound(backend, gradients):
    hidden, weight, targets = inputs(10_000, 896, VOCABULARY, torch.bfloat16, "cuda")
    loss, buffer = on_policy_loss(torch.ones(10_000, device="cuda")), torch.zeros_like(weight, dtype=torch.float32)
    arguments = hidden, Head(weight, backend=backend), targets
    for _ in range(2):  # cuBLAS allocates its workspace on first use.
        torch.cuda.reset_peak_memory_stats()
        result = fused_linear_loss(*arguments, loss, buffer) if gradients else token_stats(*arguments)
        measured = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del result
    estimate = scratch_bytes(10_000, VOCABULARY, 896, torch.bfloat16, hidden.device, backend, gradients)
    # The allocator rounds each large block up, and a narrow tile has twice the statistics of a wide one.
    assert measured - 4 * 2**20 <= estimate < 1.1 * measured + 32 * 2**20
