import dataclasses
from functools import partial

import pytest
import torch

from hybrid_grpo_kernels.fused_loss import Head, VocabShard, coupled_linear_loss, fused_linear_loss, token_stats
from hybrid_grpo_kernels.objectives import from_function
from hybrid_grpo_kernels.tuning import INTERPRETED
from tests.kernels.reference import (
    assert_close,
    both_backends,
    clipped_losses,
    dense_stats,
    dense_sweep,
    fused_sweep,
    inputs,
    off_policy_loss,
    relative_error,
)

NEGATIVE_LOGPROBS = from_function(lambda logprobs, rows: -logprobs)


@both_backends
@pytest.mark.parametrize("chunk_tokens", [1, 3, None])
@pytest.mark.parametrize("fused_loss", [True, False])
def test_matches_autograd_however_the_tokens_are_chunked(backend, chunk_tokens, fused_loss):
    hidden, weight, targets = inputs()
    loss = off_policy_loss(hidden, weight, targets, 0.7)
    objective = loss if fused_loss else from_function(partial(clipped_losses, loss))
    actual = fused_sweep(hidden, Head(weight, None, 0.7, backend, chunk_tokens), targets, objective)
    assert_close(actual, dense_sweep(hidden, weight, targets, loss, 0.7))


@both_backends
@pytest.mark.parametrize("trainable", [True, False])
def test_an_objective_may_couple_tokens_of_different_chunks(backend, trainable):
    def losses(logprobs, rows):
        assert rows == slice(0, 7)
        return torch.linspace(-1, 2, 7) * (logprobs.mean() + 5).exp() + logprobs.flip(0).sin()

    hidden, weight, targets = inputs()
    leaves = [tensor.double().requires_grad_() for tensor in (hidden, weight)]
    expected = losses(dense_stats(*leaves, targets, 0.7)[0], slice(0, 7))
    hidden_grad, weight_grad = torch.autograd.grad(expected.sum(), leaves)
    buffer = torch.zeros_like(weight) if trainable else None
    result = coupled_linear_loss(hidden, Head(weight, None, 0.7, backend, 3), targets, from_function(losses), buffer)
    assert_close((result.losses, result.hidden_grad), (expected, hidden_grad))
    assert_close(buffer, weight_grad if trainable else None)


@both_backends
@pytest.mark.parametrize("offset", [0.0, 200.0, -200.0])
def test_rows_of_several_tiles_at_logits_that_overflow_exp(backend, offset):
    hidden, weight, _ = inputs(tokens=4, vocabulary=2 * INTERPRETED.columns + 5)
    hidden[:, 0], weight[:, 0] = 1, offset + torch.linspace(0, 4, len(weight))
    targets = torch.tensor([0, INTERPRETED.columns - 1, INTERPRETED.columns, len(weight) - 1])
    loss = off_policy_loss(hidden, weight, targets)
    actual = fused_sweep(hidden, Head(weight, backend=backend), targets, loss)
    assert_close(actual, dense_sweep(hidden, weight, targets, loss), 2e-3 if offset else 2e-5)


@both_backends
def test_bf16_inputs_keep_fp32_logits(backend):
    hidden, weight, targets = inputs(dtype=torch.bfloat16, spread=8.0)
    loss = off_policy_loss(hidden, weight, targets)
    actual = fused_sweep(hidden, Head(weight, backend=backend, chunk_tokens=3), targets, loss)
    expected = dense_sweep(hidden, weight, targets, loss)
    assert actual["hidden_grad"].dtype == torch.bfloat16
    for name in expected:
        assert relative_error(actual[name], expected[name]) < (5e-3 if name.endswith("grad") else 1e-5), name


@both_backends
def test_token_stats_equal_the_sweeps_bit_for_bit(backend):
    hidden, weight, targets = inputs()
    head = Head(weight.requires_grad_(), None, 0.7, backend, 3)
    stats, result = (
        token_stats(hidden, head, targets),
        fused_linear_loss(hidden, head, targets, NEGATIVE_LOGPROBS, None),
    )
    assert torch.equal(stats.logprobs, result.logprobs) and torch.equal(stats.entropy, result.entropy)
    assert not stats.logprobs.requires_grad


@both_backends
def test_gradient_is_added_to_the_buffer_and_padding_is_ignored(backend):
    hidden, weight, targets = inputs()
    loss = off_policy_loss(hidden, weight, targets)
    head = Head(torch.cat([weight, torch.full((3, 16), torch.nan)]), VocabShard(0, 37, None), backend=backend)
    buffer = torch.ones(40, 16)
    result = fused_linear_loss(hidden, head, targets, loss, buffer)
    assert_close(result._asdict() | {"weight_grad": buffer[:37] - 1}, dense_sweep(hidden, weight, targets, loss))
    assert buffer[37:].eq(1).all()


@both_backends
@pytest.mark.parametrize("masked", [slice(2, 3), slice(None)], ids=["one", "all"])
def test_masked_tokens_with_a_log_ratio_of_100_add_nothing(backend, masked):
    hidden, weight, targets = inputs()
    loss = off_policy_loss(hidden, weight, targets)
    loss.weights[masked] = 0
    expected = dense_sweep(hidden, weight, targets, loss)
    extreme = loss.old_logprobs.where(loss.weights != 0, expected["logprobs"].float() - 100)
    loss = dataclasses.replace(loss, old_logprobs=extreme)
    actual = fused_sweep(hidden, Head(weight, backend=backend), targets, loss)
    assert_close(actual, expected)
    assert not actual["losses"][masked].any() and not actual["hidden_grad"][masked].any()
    assert actual["weight_grad"].any() == loss.weights.any()


@both_backends
def test_no_tokens_give_empty_results(backend):
    hidden, weight, targets = inputs(tokens=0)
    head = Head(weight, backend=backend)
    actual = fused_sweep(hidden, head, targets, off_policy_loss(hidden, weight, targets))
    assert not actual.pop("weight_grad").any()
    assert [output.shape for output in actual.values()] == [(0,), (0,), (0,), (0, 16)]
    assert token_stats(hidden, head, targets).entropy.shape == (0,)


def test_runs_inside_an_autograd_functions_forward():
    hidden, weight, targets = inputs()

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden):
            ctx.result = fused_linear_loss(hidden, Head(weight), targets, NEGATIVE_LOGPROBS, None)
            return ctx.result.losses.sum()

        @staticmethod
        def backward(ctx, upstream):
            return upstream * ctx.result.hidden_grad

    hidden.requires_grad_()
    expected = torch.autograd.grad(-dense_stats(hidden, weight, targets)[0].sum(), hidden)
    assert_close(torch.autograd.grad(Loss.apply(hidden), hidden), expected)


def test_never_reads_a_value_on_the_host():
    # Tensors on `meta` hold no values, so anything that would wait for a GPU raises.
    hidden, weight, targets = (tensor.to("meta") for tensor in inputs())
    assert fused_sweep(hidden, Head(weight, chunk_tokens=3), targets, NEGATIVE_LOGPROBS)["losses"].is_meta


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk_tokens": 0}, "chunk_tokens must be"),
        ({"shard": VocabShard(0, 38, None)}, "valid <= 37"),
        ({"shard": VocabShard(-1, 37, None)}, "start >= 0"),
        ({"shard": VocabShard(0, 0, None)}, "needs a group"),
    ],
)
def test_impossible_heads_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Head(inputs()[1], **options)


@pytest.mark.parametrize("buffer", [torch.zeros(37, 16).bfloat16(), torch.zeros(40, 16)])
def test_a_buffer_that_does_not_fit_the_weight_is_refused(buffer):
    hidden, weight, targets = inputs()
    with pytest.raises(ValueError, match=r"weight_grad must be float32 with shape \[37, 16\]"):
        fused_linear_loss(hidden, Head(weight), targets, NEGATIVE_LOGPROBS, buffer)
