"""What the kernels are compared with: dense logits in float64, differentiated by autograd."""

import pytest
import torch

from hybrid_grpo_kernels.fused_loss import fused_linear_loss
from hybrid_grpo_kernels.objectives import ClippedLoss

both_backends = pytest.mark.parametrize("backend", ["torch", "triton"])


def inputs(tokens=7, hidden_size=16, vocabulary=37, dtype=torch.float32, device="cpu", spread=3.0):
    """Hidden states, a weight and targets, whose logits have standard deviation `spread`."""
    generator = torch.Generator(device).manual_seed(0)
    hidden = torch.randn(tokens, hidden_size, generator=generator, device=device)
    weight = torch.randn(vocabulary, hidden_size, generator=generator, device=device) * spread / hidden_size**0.5
    targets = torch.randint(vocabulary, (tokens,), generator=generator, device=device)
    return hidden.to(dtype), weight.to(dtype), targets


def dense_stats(hidden, weight, targets, temperature=1.0):
    table = (hidden.double() @ weight.double().T / temperature).log_softmax(1)
    return table.gather(1, targets.long()[:, None])[:, 0], -(table.exp() * table).sum(1)


def clipped_losses(loss, logprobs, rows=slice(None)):
    """The formula that `loss`, a ClippedLoss, stands for."""
    old = logprobs.detach() if loss.old_logprobs is None else loss.old_logprobs[rows]
    ratio, advantages = (logprobs - old).exp(), loss.advantages[rows]
    losses = -torch.minimum(ratio * advantages, ratio.clamp(1 - loss.epsilon_low, 1 + loss.epsilon_high) * advantages)
    if loss.beta:
        gap = (loss.ref_logprobs[rows] - logprobs).clamp(-20, 20)
        losses = losses + loss.beta * (gap.exp() - gap - 1).clamp(max=10)
    return loss.weights[rows] * losses


def off_policy_loss(hidden, weight, targets, temperature=1.0):
    """Ratios below, inside and above the clip range, each with both signs of advantage, and unequal weights."""
    logprobs = dense_stats(hidden, weight, targets, temperature)[0].float()
    index = torch.arange(len(targets), device=targets.device)
    advantages = (1.5 - 2.0 * (index % 2)).float()
    old = logprobs + 0.05 + 0.5 * (index % 3 - 1)
    return ClippedLoss(advantages, 0.1 * (1 + index % 5), old, logprobs + index.sin(), 0.2, 0.28, 0.04)


def dense_sweep(hidden, weight, targets, loss, temperature=1.0):
    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    logprobs, entropy = dense_stats(hidden, weight, targets, temperature)
    losses = clipped_losses(loss, logprobs)
    losses.sum().backward()
    outputs = {"logprobs": logprobs.detach(), "entropy": entropy.detach(), "losses": losses.detach()}
    return outputs | {"hidden_grad": hidden.grad, "weight_grad": weight.grad}


def fused_sweep(hidden, head, targets, objective):
    weight_grad = head.weight.new_zeros(head.weight.shape, dtype=torch.float32)
    return fused_linear_loss(hidden, head, targets, objective, weight_grad)._asdict() | {"weight_grad": weight_grad}


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def assert_accurate(actual, expected, gradient_tolerance, tolerance=1e-3):
    for name in ("logprobs", "entropy", "losses"):
        assert (actual[name] - expected[name]).abs().max() < tolerance, name
    for name in ("hidden_grad", "weight_grad"):
        assert relative_error(actual[name], expected[name]) < gradient_tolerance, name


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()
