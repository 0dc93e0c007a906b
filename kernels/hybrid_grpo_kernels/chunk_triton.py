"""One chunk of logits in Triton: cuBLAS writes it, one kernel reduces it, another turns it into its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid_grpo_kernels.launch import launch
from hybrid_grpo_kernels.matmul import matmul
from hybrid_grpo_kernels.partials import ABSENT

MAX_BLOCK = 4096  # columns
NUM_WARPS = 8

_ABSENT = tl.constexpr(ABSENT)


# WIDTH is a constant in both kernels. A process has one or two heads, so that costs no compilations to speak of,
# and Triton 3.6's interpreter can't loop to a run-time bound under recent numpy.
@triton.jit(do_not_specialize=["tokens"])
def partials_kernel(
    logits: tl.tensor,
    columns: tl.tensor,
    partials: tl.tensor,
    tokens: int,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a token, reading its row once and rescaling the sums whenever the peak rises."""
    token = tl.program_id(0).to(tl.int64)  # token * WIDTH can pass 2**31
    row = logits + token * WIDTH
    peak = tl.full((), _ABSENT, tl.float32)
    mass = tl.full((), 0.0, tl.float32)
    moment = tl.full((), 0.0, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        inside = offsets < WIDTH
        scaled = tl.where(inside, tl.load(row + offsets, mask=inside, other=0.0) * scale, _ABSENT)
        new_peak = tl.maximum(peak, tl.max(scaled, 0))
        exponents = scaled - new_peak
        terms = tl.exp(exponents)
        shift = peak - new_peak
        decay = tl.exp(shift)
        moment = decay * (moment + shift * mass) + tl.sum(terms * exponents, 0)
        mass = decay * mass + tl.sum(terms, 0)
        peak = new_peak

    column = tl.load(columns + token)
    chosen = tl.load(row + column, mask=(column >= 0) & (column < WIDTH), other=float("-inf")) * scale
    tl.store(partials + token, peak)
    tl.store(partials + token + tokens, mass)
    tl.store(partials + token + 2 * tokens, moment)
    tl.store(partials + token + 3 * tokens, chosen)


@triton.jit
def logits_grad_kernel(
    logits: tl.tensor,
    columns: tl.tensor,
    log_normalizer: tl.tensor,
    logprobs_grad: tl.tensor,
    grad: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a block of a token's row. `grad` may be `logits`."""
    token = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < WIDTH
    scaled = tl.load(logits + token * WIDTH + offsets, mask=inside, other=float("-inf")) * scale
    probabilities = tl.exp(scaled - tl.load(log_normalizer + token))
    one_hot = tl.where(offsets == tl.load(columns + token), 1.0, 0.0)
    values = (one_hot - probabilities) * (tl.load(logprobs_grad + token) * scale)
    tl.store(grad + token * WIDTH + offsets, values.to(grad.dtype.element_ty), mask=inside)


class TritonChunk:
    """Implements `sweep.Chunk`."""

    def __init__(self, hidden: Tensor, weight: Tensor, columns: Tensor, temperature: float) -> None:
        self._logits = matmul(hidden, weight.T)
        self._columns = columns.contiguous()
        self._scale = 1.0 / temperature
        self._dtype = hidden.dtype
        self._block = min(MAX_BLOCK, triton.next_power_of_2(len(weight)))

    def partials(self) -> Tensor:
        tokens, width = self._logits.shape
        partials = self._logits.new_empty((4, tokens))
        arguments = (self._logits, self._columns, partials, tokens, self._scale)
        launch(partials_kernel, (tokens,), *arguments, WIDTH=width, BLOCK=self._block, num_warps=NUM_WARPS)
        return partials

    def logits_grad(self, log_normalizer: Tensor, logprobs_grad: Tensor) -> Tensor:
        tokens, width = self._logits.shape
        # The interpreter narrows by truncating, which would bias the gradient, so on a CPU PyTorch rounds it.
        kernel_narrows = self._logits.is_cuda and self._dtype != torch.float32
        grad = torch.empty_like(self._logits, dtype=self._dtype) if kernel_narrows else self._logits
        per_token = (self._columns, log_normalizer.contiguous(), logprobs_grad.contiguous())
        arguments = (self._logits, *per_token, grad, self._scale)
        grid = (tokens, triton.cdiv(width, self._block))
        launch(logits_grad_kernel, grid, *arguments, WIDTH=width, BLOCK=self._block, num_warps=NUM_WARPS)
        return grad.to(self._dtype)
