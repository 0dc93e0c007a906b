import dataclasses
import itertools

import pytest
import torch

from hybrid_grpo_kernels.objectives import ClippedLoss, from_function
from tests.kernels.reference import assert_close, clipped_losses

ALL = slice(None)


def plain_loss(tokens, **changes):
    return dataclasses.replace(
        ClippedLoss(torch.ones(tokens), torch.ones(tokens), None, None, 0.2, 0.2, 0.0), **changes
    )


@pytest.mark.parametrize("on_policy", [True, False])
@pytest.mark.parametrize("beta", [0.0, 0.04])
def test_clipped_loss_matches_autograd_in_every_branch(on_policy, beta):
    log_ratios = [-30, -1, -0.23, -0.21, 0, 0.1, 0.24, 0.26, 1, 30]
    drifts = [-100, -20.5, -11.1, -10.9, -1, 0, 0.5, 2.6, 2.62, 20.5, 100]
    cases = torch.tensor(list(itertools.product(log_ratios, drifts, [-2, -0.5, 0, 1, 3])))
    log_ratio, drift, advantages = cases.unbind(1)  # strided, and longer than one of the kernel's blocks
    logprobs, weights = torch.linspace(-3, -1, len(cases)), torch.linspace(0.1, 2, len(cases))
    loss = ClippedLoss(
        advantages, weights, None if on_policy else logprobs - log_ratio, logprobs + drift, 0.2, 0.28, beta
    )

    rows = slice(3, len(cases) - 2)
    leaf = logprobs[rows].double().requires_grad_()
    expected = clipped_losses(loss, leaf, rows)
    assert_close(loss(logprobs[rows], rows), (expected.detach(), *torch.autograd.grad(expected.sum(), leaf)))


@pytest.mark.parametrize("epsilon", [0.2, 0.0])
@pytest.mark.parametrize("old", [None, torch.tensor([-1.0, -2.0, -3.0])])
def test_a_ratio_of_one_gives_the_whole_policy_gradient(old, epsilon):
    advantages = torch.tensor([1.5, -0.25, 0.0])
    loss = plain_loss(3, advantages=advantages, old_logprobs=old, epsilon_low=epsilon, epsilon_high=epsilon)
    losses, grads = loss(torch.tensor([-1.0, -2.0, -3.0]), ALL)
    assert losses.tolist() == grads.tolist() == (-advantages).tolist()


def test_masked_tokens_give_exactly_zero_whatever_they_hold():
    logprobs = torch.tensor([-1.0, -1.0, -torch.inf, -1.0, -1.0])
    others = torch.tensor([-101.0, 99.0, -1.0, torch.nan, -1.0])
    weights = torch.tensor([0.0, 0.0, 0.0, 0.0, 1.0])
    losses, grads = ClippedLoss(-torch.ones(5), weights, others, others, 0.2, 0.2, 0.04)(logprobs, ALL)
    assert losses.tolist() == grads.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("name", ["old_logprobs", "ref_logprobs", "advantages"])
def test_nan_in_a_live_token_reaches_the_loss(name):
    loss = plain_loss(1, **{"ref_logprobs": torch.zeros(1), "beta": 0.1, name: torch.tensor([torch.nan])})
    assert all(output.isnan().all() for output in loss(torch.zeros(1), ALL))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"beta": 0.1}, "needs ref_logprobs"),
        ({"advantages": torch.ones(2)}, "advantages must have"),
        ({"old_logprobs": torch.ones(3).bfloat16()}, "old_logprobs must have"),
        ({"weights": torch.ones(3, 1)}, "weights must have"),
        ({"epsilon_low": -0.1}, "epsilons must be"),
    ],
)
def test_inconsistent_losses_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        plain_loss(3, **change)


def test_a_loss_shorter_than_the_sweep_is_refused():
    with pytest.raises(ValueError, match="holds 1 tokens"):
        plain_loss(3)(torch.zeros(2), slice(2, 4))


def test_a_function_is_differentiated_even_under_no_grad():
    scales = torch.tensor([1.0, 2.0, 3.0])
    objective = from_function(lambda logprobs, rows: scales[rows] * logprobs**2)
    with torch.no_grad():
        losses, grads = objective(torch.tensor([-1.0, -2.0]), slice(1, 3))
    assert (losses.tolist(), grads.tolist()) == ([2, 12], [-4, -12])
    assert not losses.requires_grad


def test_a_function_that_reduces_its_losses_is_refused():
    with pytest.raises(ValueError, match="a loss for each of 2 tokens"):
        from_function(lambda logprobs, rows: logprobs.mean())(torch.zeros(2), ALL)
