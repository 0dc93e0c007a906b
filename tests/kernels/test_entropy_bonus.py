"""The entropy term's gradient equals autograd's, and takes no further GEMM."""

import pytest
import torch

from hybrid_grpo_kernels import fused_loss
from hybrid_grpo_kernels.fused_loss import Head, coupled_linear_loss, fused_linear_loss
from tests.kernels.reference import both_backends, clipped_losses, dense_stats, inputs, off_policy_loss


@both_backends
@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize("linear_loss", [fused_linear_loss, coupled_linear_loss])
@pytest.mark.parametrize(
    ("dtype", "spread", "tolerance"), [(torch.float32, 3, 2e-5), (torch.float32, 60, 2e-4), (torch.bfloat16, 3, 1e-2)]
)
def test_the_losses_and_gradients_are_autograds(backend, trainable, linear_loss, dtype, spread, tolerance):
    hidden, weight, targets = inputs(vocabulary=300, dtype=dtype, spread=spread)  # at 60, most probabilities are 0
    loss = off_policy_loss(hidden, weight, targets, 0.7)
    weight_grad = torch.zeros(weight.shape) if trainable else None
    result = linear_loss(hidden, Head(weight, None, 0.7, backend, chunk_tokens=4), targets, loss, weight_grad, -1.5)

    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    logprobs, entropy = dense_stats(hidden, weight, targets, 0.7)
    losses = clipped_losses(loss, logprobs) - 1.5 * entropy
    losses.sum().backward()
    pairs = [(result.losses, losses), (result.hidden_grad, hidden.grad), (weight_grad, weight.grad)]
    for actual, expected in pairs[: 2 + trainable]:
        assert (actual - expected).norm() < tolerance * expected.norm()


@both_backends
def test_the_logits_are_computed_once(backend, monkeypatch):
    hidden, weight, targets = inputs()
    make_chunk, calls = fused_loss._CHUNKS[backend], []
    monkeypatch.setitem(fused_loss._CHUNKS, backend, lambda *args: calls.append(1) or make_chunk(*args))
    fused_linear_loss(
        hidden, Head(weight, backend=backend), targets, off_policy_loss(hidden, weight, targets), None, 1.0
    )
    assert len(calls) == 1
