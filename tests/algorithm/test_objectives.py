import math

import pytest
import torch

from hybrid_grpo.algorithm.objectives import TokenTerms, is_clipped, token_losses
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo_kernels.objectives import ClippedLoss


def loss_and_gradient(logprobs, terms, settings):
    logprobs = logprobs.clone().requires_grad_()
    losses = token_losses(logprobs, terms, settings)
    return losses.detach(), torch.autograd.grad(losses.sum(), logprobs)[0]


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (1.5, -2, 3.0, 3.0), (0.5, 2, -1.0, -1.0), (0.5, -2, 1.6, 0)],
)
def test_the_clip_acts_only_where_it_lowers_the_gain(ratio, advantage, loss, gradient):
    terms = TokenTerms(torch.tensor([float(advantage)]), torch.ones(1), torch.tensor([-3.0]), None)
    logprobs, settings = torch.tensor([math.log(ratio) - 3]), LossSettings(epsilon=0.2, beta=0)
    assert [x.item() for x in loss_and_gradient(logprobs, terms, settings)] == pytest.approx([loss, gradient], abs=1e-5)
    assert is_clipped(logprobs, terms, settings).item() == (gradient == 0)


def test_the_kl_term_stops_at_its_limit():
    terms = TokenTerms(torch.zeros(3), torch.ones(3), None, torch.tensor([-29.0, -27.0, -130.0]))
    losses, gradient = loss_and_gradient(torch.full((3,), -30.0), terms, LossSettings(beta=0.5))
    assert losses.tolist() == pytest.approx([0.5 * (math.e - 2), 5, 5])
    assert gradient.tolist() == pytest.approx([0.5 * (1 - math.e), 0, 0])


def test_a_log_ratio_of_100_under_the_mask_gives_zero_and_not_nan():
    far = torch.tensor([-201.0, -1.0])
    terms = TokenTerms(torch.tensor([-1.0, 1.0]), torch.zeros(2), far, far)
    for values in loss_and_gradient(torch.full((2,), -101.0), terms, LossSettings()):
        assert values.tolist() == [0, 0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("on_policy", [True, False])
@pytest.mark.parametrize(("beta", "epsilon"), [(0, 0.2), (0.04, 0.2), (0.5, 0)])
def test_the_triton_form_equals_the_pytorch_one(device, on_policy, beta, epsilon):
    torch.manual_seed(0)
    logprobs, advantages, weights, to_old, to_reference = torch.randn(5, 300, device=device)
    old, reference = None if on_policy else logprobs + 0.4 * to_old, logprobs + 6 * to_reference if beta else None
    tensors = (advantages, weights.relu(), old, reference)
    expected = loss_and_gradient(logprobs, TokenTerms(*tensors), LossSettings(beta=beta, epsilon=epsilon))
    found = ClippedLoss(*tensors, epsilon, epsilon, beta)(logprobs, slice(0, 300))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
