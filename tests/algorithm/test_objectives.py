import math

import pytest
import torch

from hybrid_grpo.algorithm.importance import LossInputs
from hybrid_grpo.algorithm.losses import token_losses, token_metrics
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo_kernels.objectives import ClippedLoss


def loss_and_gradient(logprobs, terms, settings):
    logprobs = logprobs.clone().requires_grad_()
    losses = token_losses(logprobs, terms, settings)
    return losses.detach(), torch.autograd.grad(losses.sum(), logprobs)[0]


def one_token(ratio, advantage, sampler=-3.0):
    values = torch.tensor([[advantage], [1.0], [sampler], [-3.0]])
    return torch.tensor([math.log(ratio) - 3]), LossInputs((1,), *values, None)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (1.5, -2, 3.0, 3.0), (0.5, 2, -1.0, -1.0), (0.5, -2, 1.6, 0)],
)
def test_the_clip_acts_only_where_it_lowers_the_gain(ratio, advantage, loss, gradient):
    inputs = *one_token(ratio, advantage), LossSettings(epsilon=0.2)
    assert [x.item() for x in loss_and_gradient(*inputs)] == pytest.approx([loss, gradient], abs=1e-5)
    assert token_metrics(*inputs)["clip_ratio/region_mean"].item() == (gradient == 0)


@pytest.mark.parametrize(("epsilon_high", "cap"), [(None, 5), (0.28, 1.28), (1, 1), (3, 3)])
def test_a_small_epsilon_high_is_added_to_one_for_the_cap_of_cispo(epsilon_high, cap):
    _, gradient = loss_and_gradient(*one_token(7, 1), LossSettings(loss_type="cispo", epsilon_high=epsilon_high))
    assert gradient.item() == pytest.approx(-cap)


@pytest.mark.parametrize(("mode", "weight"), [("token_truncate", 0.5), ("sequence_product_mask", 0)])
def test_the_floor_bounds_a_rollout_weight_from_below(mode, weight):
    settings = LossSettings(rollout_importance_sampling_mode=mode, rollout_importance_sampling_floor=0.5)
    assert loss_and_gradient(*one_token(1, 1, sampler=-1.0), settings)[1].item() == pytest.approx(-weight)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("on_policy", [True, False])
@pytest.mark.parametrize(("beta", "low", "high"), [(0, 0.2, 0.2), (0.04, 0.2, 0.28), (0.5, 0, 0)])
def test_the_triton_form_equals_the_pytorch_one(device, on_policy, beta, low, high):
    torch.manual_seed(0)
    logprobs, advantages, weights, to_old, to_reference = torch.randn(5, 300, device=device)
    old, reference = None if on_policy else logprobs + 0.4 * to_old, logprobs + 6 * to_reference if beta else None
    terms = LossInputs((300,), advantages, weights.relu(), logprobs, old, reference)
    expected = loss_and_gradient(logprobs, terms, LossSettings(beta=beta, epsilon=low, epsilon_high=high))
    found = ClippedLoss(advantages, weights.relu(), old, reference, low, high, beta)(logprobs, slice(0, 300))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("delta", [1.1, 1.4])
@pytest.mark.parametrize("advantage", [2, -2])
@pytest.mark.parametrize("ratio", [0.5, 1.05, 1.15, 1.3, 2])
def test_delta_caps_only_the_unclipped_term_even_inside_the_clip(ratio, advantage, delta):
    r = torch.tensor(float(ratio), requires_grad=True)
    expected = -torch.minimum(r.clamp(max=delta) * advantage, r.clamp(0.8, 1.2) * advantage)
    expected.backward()
    found = loss_and_gradient(*one_token(ratio, advantage), LossSettings(epsilon=0.2, delta=delta))
    assert [x.item() for x in found] == pytest.approx([expected.item(), r.grad.item() * ratio], abs=1e-5)
