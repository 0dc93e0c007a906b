"""What a CPU can't show: compiled arithmetic, cuBLAS with fp32 outputs, real memory and host syncs."""

import pytest
import torch

from hybrid_grpo_kernels import token_logprobs
from hybrid_grpo_kernels.objectives import ClippedLoss
from hybrid_grpo_kernels.sweep import Head, VocabShard, sweep, token_stats
from tests.kernels.reference import (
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


def assert_accurate(actual, expected, gradient_tolerance):
    for name in ("logprobs", "entropy", "losses"):
        assert (actual[name] - expected[name]).abs().max() < 1e-3, name
    for name in ("hidden_grad", "weight_grad"):
        assert relative_error(actual[name], expected[name]) < gradient_tolerance, name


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


def test_token_logprobs_differentiates_strided_bf16_inputs():
    hidden, weight, targets = inputs(600, 896, VOCABULARY, torch.bfloat16, "cuda")
    leaves = [hidden.requires_grad_(), weight.requires_grad_()]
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
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert torch.equal(stats.logprobs, first["logprobs"])


def test_bf16_scratch_is_six_bytes_for_each_logit_of_a_chunk():
    hidden, weight, targets = inputs(4096, 896, VOCABULARY, torch.bfloat16, "cuda")
    loss, buffer = on_policy_loss(torch.ones(4096, device="cuda")), torch.zeros_like(weight, dtype=torch.float32)
    arguments = hidden, Head(weight, chunk_tokens=512), targets, loss, buffer
    sweep(*arguments)  # cuBLAS allocates its workspace on first use.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sweep(*arguments)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * 6 * 512 * VOCABULARY
