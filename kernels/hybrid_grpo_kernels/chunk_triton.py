"""One chunk in Triton: the buffers and launches of `softmax_kernels.py`."""

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hybrid_grpo_kernels.launch import launch
from hybrid_grpo_kernels.softmax_kernels import logits_grad_kernel, partials_kernel, tiles_kernel
from hybrid_grpo_kernels.tilings import MAX_DEPTH, Tiling, choose_tiling

BLOCK_TOKENS = 32  # in a program of the two kernels that only move memory
MERGED_TILES = 64


class TritonChunk:
    """Implements `sweep.Chunk`."""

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
        self._chosen = hidden.new_full((len(hidden),), -torch.inf, dtype=torch.float32)
        self._tile_stats = hidden.new_empty((3, self._across, len(hidden)), dtype=torch.float32)
        # A descriptor needs something to describe, even if nothing is stored.
        shape = (len(hidden), self._across * self._tiling.columns) if differentiable else (1, self._tiling.columns)
        self._terms = hidden.new_empty(shape)
        self._multiply(_aligned(hidden), _aligned(weight), differentiable)

    def partials(self) -> Tensor:
        partials = self._chosen.new_empty((4, self._tokens))
        arguments = (self._tile_stats, self._chosen, partials, self._tokens, self._scale)
        grid = (triton.cdiv(self._tokens, BLOCK_TOKENS),)
        launch(partials_kernel, grid, *arguments, ACROSS=self._across, TOKENS=BLOCK_TOKENS, TILES=MERGED_TILES)
        return partials

    def logits_grad(self, log_normalizer: Tensor, logprobs_grad: Tensor) -> Tensor:
        per_token = (self._columns, log_normalizer, logprobs_grad.float().contiguous())
        arguments = (self._terms, self._tile_stats, *per_token, self._tokens, self._scale)
        grid = (self._across, triton.cdiv(self._tokens, BLOCK_TOKENS))
        sizes = {"ACROSS": self._across, "TOKENS": BLOCK_TOKENS, "COLUMNS": self._tiling.columns}
        launch(logits_grad_kernel, grid, *arguments, **sizes, num_warps=8)
        return self._terms[:, : self._width]

    def _multiply(self, hidden: Tensor, weight: Tensor, keep: bool) -> None:
        tiling = self._tiling
        matrices = [hidden, weight, self._terms]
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
            *(*matrices, self._tile_stats, self._chosen, self._tokens, int(keep), self._scale),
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
    """Dense rows of whole steps on a 16-byte boundary, as wide loads need. A real model's tensors are so already."""
    rows, size = matrix.shape
    if matrix.stride() == (size, 1) and size % MAX_DEPTH == 0 and matrix.data_ptr() % 16 == 0:
        return matrix
    copy = matrix.new_zeros((rows, size + -size % MAX_DEPTH))
    copy[:, :size] = matrix
    return copy


def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2
