"""The trainer's losses through the Triton kernels, in chunks that cut across completions."""

import pytest
import torch

from hybrid_grpo.algorithm.importance import CORRECTIONS, LossInputs, couples_tokens
from hybrid_grpo.algorithm.losses import LOSS_TYPES, token_losses
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo_kernels.fused_loss import Head, coupled_linear_loss, fused_linear_loss
from hybrid_grpo_kernels.objectives import from_function
from tests.kernels.reference import assert_close, dense_stats, inputs

LENGTHS, TEMPERATURE = (3, 3, 3, 3), 0.7
LEVELS = ("token", "sequence", "sequence_token")
CASES = [
    *[{"loss_type": name, "importance_sampling_level": level} for name in LOSS_TYPES for level in LEVELS],
    *[{"rollout_importance_sampling_mode": mode} for mode in CORRECTIONS],
    {"delta": 1.4, "epsilon_high": 0.28},
    {"use_bias_correction_kl": True},
]


def problem(weights):
    """Tokens and whole completions alike have ratios below, inside and above the clip range."""
    hidden, weight, targets = inputs(sum(LENGTHS))
    logprobs = dense_stats(hidden, weight, targets, TEMPERATURE)[0].float()
    wave = torch.arange(len(targets)).sin()
    advantages, drifts = torch.tensor([[1.5, -0.5, 1.0, -2.0], [0.5, 0.4, 0.05, -0.1]]).repeat_interleave(3, 1)
    old = logprobs - drifts - 0.45 * wave
    return hidden, weight, targets, LossInputs(LENGTHS, advantages, weights, old - wave, old, logprobs + wave)


def fused(hidden, weight, targets, terms, settings, buffer):
    run = coupled_linear_loss if couples_tokens(terms, settings) else fused_linear_loss
    objective = from_function(lambda logprobs, rows: token_losses(logprobs, terms[rows], settings))
    return run(hidden, Head(weight, None, TEMPERATURE, "triton", chunk_tokens=7), targets, objective, buffer)


@pytest.mark.parametrize("options", CASES, ids=lambda options: "-".join(map(str, options.values())))
def test_matches_float64_autograd_with_a_trainable_and_a_frozen_head(options):
    hidden, weight, targets, terms = problem(torch.linspace(0.2, 2, sum(LENGTHS)))
    settings, buffer = LossSettings(beta=0.1, **options), torch.zeros_like(weight)
    leaves = [tensor.double().requires_grad_() for tensor in (hidden, weight)]
    losses = token_losses(dense_stats(*leaves, targets, TEMPERATURE)[0], terms, settings)
    hidden_grad, weight_grad = torch.autograd.grad(losses.sum(), leaves)
    for result in (fused(hidden, weight, targets, terms, settings, target) for target in (buffer, None)):
        assert_close((result.losses, result.hidden_grad), (losses, hidden_grad), 5e-5)
    assert_close(buffer, weight_grad, 5e-5)


@pytest.mark.parametrize(
    ("loss_type", "level"),
    [*[(name, "token") for name in ("grpo", "dapo", "dr_grpo", "cispo", "sapo")], ("grpo", "sequence")],
)
def test_matches_ligers_loss_and_gradients(loss_type, level):
    liger = pytest.importorskip("liger_kernel.chunked_loss")
    shared = {"loss_type": loss_type, "importance_sampling_level": level, "beta": 0.1}
    shared["epsilon_high"] = 1.25 if loss_type == "cispo" else 0.28
    hidden, weight, targets, terms = problem(
        torch.tensor(LOSS_TYPES[loss_type].weights(LENGTHS, 5)).repeat_interleave(3)
    )
    buffer = torch.zeros_like(weight)
    result = fused(hidden, weight, targets, terms, LossSettings(**shared), buffer)

    leaves = [hidden.requires_grad_(), weight.requires_grad_()]
    per_token = hidden, targets, terms.advantages, terms.ref_logprobs, terms.old_logprobs
    states, ids, advantages, ref, old = (tensor.unflatten(0, (4, 3)) for tensor in per_token)
    module = liger.LigerFusedLinearGRPOLoss(compiled=False, max_completion_length=5, temperature=TEMPERATURE, **shared)
    loss, _ = module(states, weight, ids, torch.ones(4, 3), advantages[:, 0], None, ref, old)
    assert_close((result.losses.sum(), result.hidden_grad, buffer), (loss, *torch.autograd.grad(loss, leaves)))
