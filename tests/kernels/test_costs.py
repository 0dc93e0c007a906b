"""The arithmetic and the memory that each path spends."""

import gc
import itertools
import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from hybrid_grpo_kernels import interpreter, softmax_triton, token_logprobs, tuning
from hybrid_grpo_kernels.backend import launch
from hybrid_grpo_kernels.fused_loss import Head, coupled_linear_loss, fused_linear_loss, token_stats
from hybrid_grpo_kernels.objectives import from_function
from hybrid_grpo_kernels.tuning import GPU_CHUNK_BYTES, MAX_CHUNK_TOKENS, default_chunk_tokens, scratch_bytes
from tests.kernels.reference import both_backends, inputs

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
LOSS = from_function(lambda logprobs, rows: -logprobs)


def backward(hidden, head, targets, buffer):
    weight = head.weight.requires_grad_(buffer is not None)
    token_logprobs(hidden.requires_grad_(), weight, targets, backend=head.backend).sum().backward()


@torch.no_grad()
def without_grad(hidden, head, targets, buffer):
    token_logprobs(hidden.requires_grad_(), head.weight.requires_grad_(), targets, backend=head.backend)


PATHS = {
    "fused_linear_loss": lambda hidden, head, targets, buffer: fused_linear_loss(hidden, head, targets, LOSS, buffer),
    "coupled_linear_loss": lambda hidden, head, targets, buffer: coupled_linear_loss(
        hidden, head, targets, LOSS, buffer
    ),
    "token_stats": lambda hidden, head, targets, buffer: token_stats(hidden, head, targets),
    "token_logprobs": backward,
    "token_logprobs under no_grad": without_grad,
}


class MultiplyAdds(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, arguments, options=None):
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.add(arguments[-2], arguments[-1])
        return operator(*arguments, **options or {})

    def add(self, left, right):
        self.count += math.prod(left.shape) * right.shape[1]


@both_backends
@pytest.mark.parametrize(
    ("path", "trainable", "gemms"),
    [
        ("fused_linear_loss", True, 3),
        ("fused_linear_loss", False, 2),
        ("token_stats", False, 1),
        ("coupled_linear_loss", True, 4),
        ("coupled_linear_loss", False, 2),
        ("token_logprobs", True, 4),
        ("token_logprobs", False, 2),
        ("token_logprobs under no_grad", True, 1),
    ],
)
def test_gemm_flops(backend, path, trainable, gemms, monkeypatch):
    counter, dot = MultiplyAdds(), interpreter._dot

    def counted_dot(builder, left, right, *rest):
        counter.add(left.data, right.data)
        return dot(builder, left, right, *rest)

    monkeypatch.setattr(interpreter, "_dot", counted_dot)
    hidden, weight, targets = inputs(128, 64, 512)  # whole tiles
    head, buffer = Head(weight, backend=backend, chunk_tokens=64), torch.zeros_like(weight) if trainable else None
    with counter:
        PATHS[path](hidden, head, targets, buffer)
    assert counter.count == gemms * 128 * 64 * 512


def peak_bytes(run):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = run()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns()))), result


@pytest.fixture
def measure(monkeypatch, request):
    """Peak bytes beyond the results, in chunks of 32 tokens, with what `scratch_bytes` says of them."""

    # Triton's interpreter leaves its arguments in a reference cycle, which a compiled launch doesn't.
    def launch_and_collect(*arguments, **options):
        launch(*arguments, **options)
        gc.collect(0)

    monkeypatch.setattr(softmax_triton, "launch", launch_and_collect)
    monkeypatch.setattr(tuning, "MAX_CHUNK_TOKENS", 32)
    gc.disable()  # keeps that cycle in the youngest generation, which is quick to collect
    request.addfinalizer(gc.enable)

    def run(path, backend, tokens, hidden_size, rows, dtype):
        hidden, weight, targets = inputs(tokens, hidden_size, rows, dtype)
        buffer = torch.zeros(weight.shape)
        peak, result = peak_bytes(lambda: PATHS[path](hidden, Head(weight, backend=backend), targets, buffer))
        estimate = scratch_bytes(tokens, rows, hidden_size, dtype, CPU, backend, gradients=path != "token_stats")
        return peak - sum(tensor.nbytes for tensor in result), estimate

    return run


@both_backends
@pytest.mark.parametrize("path", ["fused_linear_loss", "token_stats"])
def test_scratch_is_flat_from_1x_to_10x_the_tokens(backend, path, measure):
    few, many = (measure(path, backend, tokens, 64, 1024, torch.float32)[0] for tokens in (32, 320))
    assert few <= many <= few + 16 * 32  # The last chunk's results may outlive the start of the next.


def test_triton_stores_no_logits_without_a_gradient(measure):
    assert measure("token_stats", "triton", 32, 64, 4096, torch.bfloat16)[0] < 32 * 4096 / 8  # under a bit each


@both_backends
@pytest.mark.parametrize("path", ["fused_linear_loss", "coupled_linear_loss", "token_stats"])
@pytest.mark.parametrize(
    "shape", [(40, 64, 2000, torch.float32), (20, 64, 2000, torch.bfloat16), (40, 200, 600, torch.bfloat16)], ids=str
)
def test_scratch_bytes_is_a_close_upper_bound(backend, path, shape, measure):
    measured, estimate = measure(path, backend, *shape)
    assert measured <= estimate < 1.02 * measured + 256 * 32


@pytest.mark.parametrize(("hidden_size", "rows"), [(8192, 38_016), (8192, 19_008), (3584, 152_064), (896, 152_064)])
def test_scratch_at_16k_tokens_is_a_tenth_of_eager_pytorchs(hidden_size, rows):
    hidden, weight, targets = inputs(64, 8, 4096, torch.bfloat16)
    logits = hidden.requires_grad_() @ weight.T
    eager, _ = peak_bytes(lambda: torch.nn.functional.cross_entropy(logits.float(), targets).backward())
    ours = scratch_bytes(16_384, rows, hidden_size, torch.bfloat16, CUDA, "triton", gradients=True)
    assert 10 * ours <= eager / logits.numel() * 16_384 * rows


@pytest.mark.parametrize(("dtype", "backend", "size"), [(torch.bfloat16, "auto", 2), (torch.bfloat16, "torch", 4)])
@pytest.mark.parametrize("rows", [100, 19_008, 151_936, 262_144, 10**7])
def test_default_chunks_use_their_byte_bound_without_passing_it(rows, dtype, backend, size):
    tokens = default_chunk_tokens(rows, CUDA, dtype, backend)
    assert size * rows * tokens <= GPU_CHUNK_BYTES
    assert tokens == MAX_CHUNK_TOKENS or size * rows * tokens > GPU_CHUNK_BYTES / 2
