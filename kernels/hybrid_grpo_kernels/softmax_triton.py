"""The Triton backend: a chunk's softmax and its gradient, without ever storing a logit.

A tile is TOKENS x COLUMNS logits. `tile_stats` is [3, tiles across the vocabulary, tokens]: the max_logit, sum_exp and
sum_exp_logit of `softmax.py`, except that the first and the last are not yet divided by the temperature. `exp_logits`
is [tokens, columns padded to full tiles]. It holds exp((logit - its tile's maximum) / temperature), which lies in [0,
1] and so loses little in 16 bits.

The weight's sizes are compile-time constants, since a process has one or two heads. The number of tokens is not.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hybrid_grpo_kernels.backend import launch
from hybrid_grpo_kernels.softmax import MASKED_LOGIT, Softmax
from hybrid_grpo_kernels.tuning import MAX_DEPTH, Tiling, choose_tiling

BLOCK_TOKENS = 32  # per program, in the two memory-bound kernels
MERGED_TILES = 64

_MASKED_LOGIT = tl.constexpr(MASKED_LOGIT)
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _locate(tile: tl.tensor, down: tl.tensor, ACROSS: tl.constexpr, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's row and column in a `down` x ACROSS grid, walked column by column in bands of GROUP rows."""
    top = tile // (GROUP * ACROSS) * GROUP
    height = tl.minimum(down - top, GROUP)
    within = tile % (GROUP * ACROSS)
    return top + within % height, within // height


@triton.jit
def _load(
    matrix: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    start: int,
    ROWS: tl.constexpr,
    HIDDEN: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """Load ROWS x DEPTH values at [first, start]. Rows past the end are zeros or repeats, and must be ignored."""
    if TMA:
        block = matrix.load([first, start])
    else:
        offsets = tl.minimum(tl.arange(0, ROWS), rows - 1 - first)[:, None] * HIDDEN + tl.arange(0, DEPTH)[None, :]
        block = tl.load(matrix + (first.to(tl.int64) * HIDDEN + start) + offsets)
    return block


# `keep` is not a constexpr, so passes with and without gradients run the same machine code and get the same bits.
@triton.jit(do_not_specialize=["tokens", "keep"])
def tiles_kernel(
    columns: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    exp_logits: tl.tensor,
    tile_stats: tl.tensor,
    target_logit: tl.tensor,
    tokens: tl.tensor,
    keep: int,
    scale: float,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    """Run the first GEMM, reducing each tile in registers. With TMA, the three matrices are tensor descriptors."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    down = tl.cdiv(tokens, TOKENS)
    for tile in tl.range(tl.program_id(0), down * ACROSS, tl.num_programs(0), flatten=RESIDENT):
        tile_row, tile_column = _locate(tile, down, ACROSS, GROUP)
        top, left = tile_row * TOKENS, tile_column * COLUMNS
        logits = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for start in range(0, HIDDEN, DEPTH):
            states = _load(hidden, top, tokens, start, TOKENS, HIDDEN, DEPTH, TMA)
            vectors = _load(weight, left, WIDTH, start, COLUMNS, HIDDEN, DEPTH, TMA)
            logits = tl.dot(states, vectors.T, logits, input_precision="ieee")

        rows, lanes = tl.arange(0, TOKENS), tl.arange(0, COLUMNS)
        inside = top + rows < tokens
        target = tl.load(columns + top + rows, mask=inside, other=-1) - left
        if WIDTH % COLUMNS != 0:
            logits = tl.where(lanes[None, :] < WIDTH - left, logits, _MASKED_LOGIT)
        # No branch may read the accumulator. Triton would put a wait for the asynchronous product there: a race if it
        # is the only wait, and otherwise ptxas stops overlapping the products.
        max_logit = tl.max(logits, 1)
        shifted = logits - max_logit[:, None]
        owned = (target >= 0) & (target < tl.minimum(WIDTH - left, COLUMNS))
        if tl.max(owned.to(tl.int32), 0) != 0:  # Most tiles hold no target, and tensor cores idle meanwhile.
            picked = max_logit + tl.sum(tl.where(lanes[None, :] == target[:, None], shifted, 0.0), 1)
            tl.store(target_logit + top + rows, picked, mask=owned)

        exponentials = tl.exp2(shifted * (scale * _LOG2_E))
        sum_exp_logit = tl.sum(exponentials * shifted, 1)  # first, since registers can't hold both factors for long
        sum_exp = tl.sum(exponentials, 1)
        if keep != 0:
            if TMA:
                exp_logits.store([top, left], exponentials.to(exp_logits.dtype))
            else:
                corner = exp_logits + top.to(tl.int64) * (ACROSS * COLUMNS) + left
                offsets = rows[:, None] * (ACROSS * COLUMNS) + lanes[None, :]
                tl.store(corner + offsets, exponentials.to(exp_logits.dtype.element_ty), mask=inside[:, None])
        # These come last because Triton can't flatten a loop that ends in a branch.
        stats, plane = tile_stats + tile_column.to(tl.int64) * tokens + top, tokens.to(tl.int64) * ACROSS
        tl.store(stats + rows, max_logit, mask=inside)
        tl.store(stats + plane + rows, sum_exp, mask=inside)
        tl.store(stats + 2 * plane + rows, sum_exp_logit, mask=inside)


@triton.jit(do_not_specialize=["tokens"])
def partials_kernel(
    tile_stats: tl.tensor,
    target_logit: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    scale: float,
    ACROSS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Merge each token's tiles, TILES at a time, rescaling the sums whenever the maximum rises."""
    rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    inside = rows < tokens
    plane = tokens.to(tl.int64) * ACROSS
    max_logit = tl.full((TOKENS,), _MASKED_LOGIT, tl.float32)
    sum_exp = tl.zeros((TOKENS,), tl.float32)
    sum_exp_logit = tl.zeros((TOKENS,), tl.float32)
    for start in range(0, ACROSS, TILES):
        tiles = start + tl.arange(0, TILES)
        stats = tile_stats + tiles[:, None].to(tl.int64) * tokens + rows[None, :]
        present = (tiles[:, None] < ACROSS) & inside[None, :]
        max_logits = tl.load(stats, mask=present, other=_MASKED_LOGIT)
        sum_exps = tl.load(stats + plane, mask=present, other=0.0)
        sum_exp_logits = tl.load(stats + 2 * plane, mask=present, other=0.0)
        new_max = tl.maximum(max_logit, tl.max(max_logits, 0))
        shift, shifted = max_logit - new_max, max_logits - new_max[None, :]
        decay, decays = tl.exp(shift * scale), tl.exp(shifted * scale)
        sum_exp_logit = decay * (sum_exp_logit + shift * sum_exp) + tl.sum(
            decays * (sum_exp_logits + shifted * sum_exps), 0
        )
        sum_exp = decay * sum_exp + tl.sum(decays * sum_exps, 0)
        max_logit = new_max

    tl.store(partials + rows, max_logit * scale, mask=inside)
    tl.store(partials + tokens + rows, sum_exp, mask=inside)
    tl.store(partials + 2 * tokens + rows, sum_exp_logit * scale, mask=inside)
    tl.store(partials + 3 * tokens + rows, tl.load(target_logit + rows, mask=inside) * scale, mask=inside)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["logprobs_grad", "entropy"])
def logits_grad_kernel(
    exp_logits: tl.tensor,
    tile_stats: tl.tensor,
    columns: tl.tensor,
    log_normalizer: tl.tensor,
    logprobs_grad: tl.tensor,
    entropy: tl.tensor,
    tokens: tl.tensor,
    scale: float,
    entropy_grad: float,
    ACROSS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Overwrite `exp_logits` with the logits' gradient. `entropy` is None if the loss has no entropy term."""
    tile_column = tl.program_id(0)
    rows = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    inside = rows < tokens
    coefficient = tl.load(logprobs_grad + rows, mask=inside, other=0.0) * scale
    max_logit = tl.load(tile_stats + tile_column.to(tl.int64) * tokens + rows, mask=inside, other=0.0)
    max_probability = tl.exp(max_logit * scale - tl.load(log_normalizer + rows, mask=inside, other=0.0))
    target = tl.load(columns + rows, mask=inside, other=-1)

    lanes = tile_column * COLUMNS + tl.arange(0, COLUMNS)
    block = exp_logits + rows[:, None].to(tl.int64) * (ACROSS * COLUMNS) + lanes[None, :]
    probabilities = tl.load(block, mask=inside[:, None], other=0.0).to(tl.float32) * max_probability[:, None]
    # A confident target is its tile's maximum, stored as exactly 1, so 1 - p cancels no rounded digits.
    grad = (tl.where(lanes[None, :] == target[:, None], 1.0, 0.0) - probabilities) * coefficient[:, None]
    if entropy is not None:
        logprobs = tl.log(tl.where(probabilities > 0.0, probabilities, 1.0))
        centered = logprobs + tl.load(entropy + rows, mask=inside, other=0.0)[:, None]
        grad -= (entropy_grad * scale) * probabilities * centered
    tl.store(block, grad.to(exp_logits.dtype.element_ty), mask=inside[:, None])


class TritonChunk:
    """Implements `fused_loss.Chunk`."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        columns: Tensor,
        temperature: float,
        differentiable: bool,
        tiling: Tiling | None = None,
    ) -> None:
        self._tiling = tiling or choose_tiling(hidden.device, hidden.dtype)
        self._tokens, self._width, self._scale = len(hidden), len(weight), 1.0 / temperature
        self._across = triton.cdiv(len(weight), self._tiling.columns)
        self._columns = columns.clamp(-1, len(weight)).int()
        self._target_logit = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        self._tile_stats = hidden.new_empty((3, self._across, len(hidden)), dtype=torch.float32)
        # A descriptor needs something to describe, even if nothing is stored.
        shape = (len(hidden), self._across * self._tiling.columns) if differentiable else (1, self._tiling.columns)
        self._exp_logits = hidden.new_empty(shape)
        self._multiply(_aligned(hidden), _aligned(weight), differentiable)

    def partials(self) -> Tensor:
        partials = self._target_logit.new_empty((4, self._tokens))
        arguments = (self._tile_stats, self._target_logit, partials, self._tokens, self._scale)
        grid = (triton.cdiv(self._tokens, BLOCK_TOKENS),)
        launch(partials_kernel, grid, *arguments, ACROSS=self._across, TOKENS=BLOCK_TOKENS, TILES=MERGED_TILES)
        return partials

    def logits_grad(self, softmax: Softmax, logprobs_grad: Tensor, entropy_grad: float) -> Tensor:
        entropy = softmax.entropy if entropy_grad else None
        per_token = (self._columns, softmax.log_normalizer, logprobs_grad.float().contiguous(), entropy)
        arguments = (self._exp_logits, self._tile_stats, *per_token, self._tokens, self._scale, float(entropy_grad))
        grid = (self._across, triton.cdiv(self._tokens, BLOCK_TOKENS))
        sizes = {"ACROSS": self._across, "TOKENS": BLOCK_TOKENS, "COLUMNS": self._tiling.columns}
        launch(logits_grad_kernel, grid, *arguments, **sizes, num_warps=8)
        return self._exp_logits[:, : self._width]

    def _multiply(self, hidden: Tensor, weight: Tensor, keep: bool) -> None:
        tiling = self._tiling
        matrices = [hidden, weight, self._exp_logits]
        if tiling.tma:
            blocks = [tiling.tokens, tiling.depth], [tiling.columns, tiling.depth], [tiling.tokens, tiling.columns]
            matrices = list(map(TensorDescriptor.from_tensor, matrices, blocks))
        programs = triton.cdiv(self._tokens, tiling.tokens) * self._across
        if tiling.resident:
            programs = min(programs, tiling.resident * _multiprocessors(hidden.device))
        launch(
            tiles_kernel,
            (programs,),
            self._columns,
            *(*matrices, self._tile_stats, self._target_logit, self._tokens, int(keep), self._scale),
            WIDTH=self._width,
            HIDDEN=hidden.shape[1],
            TOKENS=tiling.tokens,
            COLUMNS=tiling.columns,
            DEPTH=tiling.depth,
            GROUP=tiling.group,
            TMA=tiling.tma,
            RESIDENT=tiling.resident > 0,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def _aligned(matrix: Tensor) -> Tensor:
    """Return `matrix` contiguous, 16-byte aligned and padded to MAX_DEPTH columns. Real models need no copy."""
    rows, size = matrix.shape
    if matrix.stride() == (size, 1) and size % MAX_DEPTH == 0 and matrix.data_ptr() % 16 == 0:
        return matrix
    copy = matrix.new_zeros((rows, size + -size % MAX_DEPTH))
    copy[:, :size] = matrix
    return copy


def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
