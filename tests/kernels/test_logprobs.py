import pytest
import torch

from hybrid_grpo_kernels import token_logprobs
from hybrid_grpo_kernels.backend import resolve_backend
from tests.kernels.reference import assert_close, both_backends, dense_stats, inputs, relative_error


def dense_logprobs_and_grads(hidden, weight, targets, upstream, temperature=1.0):
    leaves = [tensor.detach().double().requires_grad_() for tensor in (hidden, weight)]
    logprobs = dense_stats(*leaves, targets, temperature)[0]
    return logprobs.detach(), *torch.autograd.grad(logprobs, leaves, upstream.double())


def logprobs_and_grads(hidden, weight, targets, upstream, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in (hidden, weight)]
    logprobs = token_logprobs(*leaves, targets, **options)
    return logprobs.detach(), *torch.autograd.grad(logprobs, leaves, upstream)


@both_backends
@pytest.mark.parametrize(
    "upstream", [torch.linspace(-2, 3, 7), torch.tensor(2.5).expand(7)], ids=["varied", "expanded"]
)
def test_matches_autograd_under_any_upstream_gradient(backend, upstream):
    actual = logprobs_and_grads(*inputs(), upstream, temperature=0.7, backend=backend)
    assert_close(actual, dense_logprobs_and_grads(*inputs(), upstream, 0.7))


@both_backends
def test_temperature_divides_the_logits(backend):
    weight = torch.tensor([[2.0], [1.0], [0.0], [-1.0]])
    logprobs = token_logprobs(torch.ones(1, 1), weight, torch.tensor([0]), temperature=0.5, backend=backend)
    assert logprobs.item() == pytest.approx(-0.1451, abs=5e-5)


@both_backends
def test_honours_strides_and_int32_targets(backend):
    hidden, weight, targets = inputs(tokens=14, hidden_size=32)
    strided = hidden[::2, ::2], weight.T.contiguous().T[:, :16], targets.int()[::2], torch.linspace(-1, 2, 14)[::2]
    assert not any(tensor[:, None].is_contiguous() for tensor in strided)
    assert_close(logprobs_and_grads(*strided, backend=backend), dense_logprobs_and_grads(*strided))


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_inputs_give_fp32_logprobs_and_unbiased_gradients(backend, dtype):
    case = *inputs(tokens=24, dtype=dtype, spread=8.0), torch.linspace(0.3, 2, 24)
    logprobs, *grads = logprobs_and_grads(*case, backend=backend)
    expected_logprobs, *expected_grads = dense_logprobs_and_grads(*case)
    assert logprobs.dtype == torch.float32
    assert_close(logprobs, expected_logprobs)
    for grad, expected in zip(grads, expected_grads, strict=True):
        assert grad.dtype == dtype
        assert relative_error(grad, expected) < 4e-3
        # Truncating to bf16 instead of rounding would shrink the gradient by 0.3%.
        assert (grad.double().norm() / expected.norm()).item() == pytest.approx(1, abs=1.2e-3)


@both_backends
def test_autocast_does_not_round_the_logits(backend):
    with torch.autocast("cpu", torch.bfloat16):
        logprobs = token_logprobs(*inputs(), backend=backend)
    assert_close(logprobs, dense_stats(*inputs())[0])


@both_backends
def test_a_target_outside_the_vocabulary_has_probability_zero(backend):
    hidden, weight, _ = inputs(tokens=4)
    logprobs = token_logprobs(hidden, weight, torch.tensor([-100, 36, 37, 2**32]), backend=backend)
    assert logprobs.isneginf().tolist() == [True, False, True, True]


@both_backends
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3)])
def test_a_frozen_weight_gives_the_same_gradient_each_time_it_is_asked(backend, dtype, tolerance):
    hidden, weight, targets = inputs(dtype=dtype)
    logprobs = token_logprobs(hidden.requires_grad_(), weight, targets, 0.7, backend)
    for upstream in (torch.linspace(-2, 3, 7), torch.tensor(2.5).expand(7)):
        (grad,) = torch.autograd.grad(logprobs, hidden, upstream, retain_graph=True)
        expected = dense_logprobs_and_grads(hidden, weight, targets, upstream, 0.7)[1]
        assert grad.dtype == dtype and relative_error(grad, expected) < tolerance


@both_backends
def test_logprobs_are_the_same_bits_whatever_needs_a_gradient(backend):
    hidden, weight, targets = inputs(dtype=torch.bfloat16)
    plain = token_logprobs(hidden, weight, targets, backend=backend)
    frozen = token_logprobs(hidden.requires_grad_(), weight, targets, backend=backend)
    trainable = token_logprobs(hidden, weight.requires_grad_(), targets, backend=backend)
    assert torch.equal(plain, frozen) and torch.equal(plain, trainable)


@both_backends
def test_nan_in_one_token_shows_there_and_nowhere_else(backend):
    hidden, weight, targets = inputs(tokens=3)
    hidden[1, 0] = torch.nan
    assert token_logprobs(hidden, weight, targets, backend=backend).isnan().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.zeros(1, 7, 16)}, r"hidden must have shape \[T, 16\]"),
        ({"hidden": torch.zeros(7, 15)}, r"hidden must have shape \[T, 16\]"),
        ({"hidden": torch.zeros(7, 16).bfloat16()}, "one dtype"),
        ({"hidden": torch.zeros(7, 16, device="meta")}, "hidden must be on weight's device"),
        ({"weight": torch.zeros(16)}, r"weight must have shape \[V, H\]"),
        ({"weight": torch.zeros(0, 16)}, "not be empty"),
        ({"weight": torch.zeros(37, 16).double()}, "weight must be float32, bfloat16 or float16"),
        ({"targets": torch.zeros(6).long()}, r"targets must have shape \[7\]"),
        ({"targets": torch.zeros(7)}, "targets must be int64"),
        ({"backend": "cuda"}, "backend must be"),
        *[({"temperature": bad}, "temperature must be") for bad in (0, -1.0, float("nan"), float("inf"), "1")],
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        token_logprobs(**dict(zip(("hidden", "weight", "targets"), inputs(), strict=True)) | change)


@pytest.mark.parametrize(
    ("backend", "device", "expected"),
    [("auto", "cuda", "triton"), ("auto", "cpu", "torch"), ("triton", "cpu", "triton"), ("torch", "cuda", "torch")],
)
def test_only_auto_depends_on_the_device(backend, device, expected):
    assert resolve_backend(backend, torch.device(device)) == expected


def test_triton_refuses_a_device_it_cannot_run_on():
    with pytest.raises(ValueError, match="needs CUDA or CPU"):
        resolve_backend("triton", torch.device("mps"))
