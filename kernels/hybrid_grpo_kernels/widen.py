"""Dequantises an FP8 matrix in one kernel, which reads a byte and writes the result. Eager PyTorch takes two passes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid_grpo_kernels.backend import launch, resolve_backend

TILE_ROWS, TILE_COLUMNS = 32, 128


def widen(weight: Tensor, scales: Tensor, dtype: torch.dtype, backend: str = "auto") -> Tensor:
    """Return a contiguous e4m3 matrix times its float32 scales, rounded once to `dtype`.

    `scales` has one value for each of the equal blocks that cover the matrix. [rows, 1] gives each row a scale.
    """
    (rows, columns), (scale_rows, scale_columns) = weight.shape, scales.shape
    if weight.dtype != torch.float8_e4m3fn or rows % scale_rows or columns % scale_columns:
        raise ValueError(f"{list(scales.shape)} scales don't fit a {weight.dtype} matrix of {list(weight.shape)}")
    if resolve_backend(backend, weight.device) == "torch":
        result = weight.to(dtype)  # exact
        result.view(scale_rows, rows // scale_rows, scale_columns, -1).mul_(scales[:, None, :, None])
        return result
    result = torch.empty_like(weight, dtype=dtype)
    grid = (triton.cdiv(rows, TILE_ROWS), triton.cdiv(columns, TILE_COLUMNS))
    sizes = rows, columns, rows // scale_rows, columns // scale_columns
    launch(widen_kernel, grid, weight.view(torch.uint8), scales.contiguous(), result, *sizes, TILE_ROWS, TILE_COLUMNS)
    return result


@triton.jit
def widen_kernel(
    weight: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    rows: int,
    columns: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """`weight` comes as bytes, because Triton has no e4m3 type before compute capability 8.9."""
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    inside = (row < rows) & (column < columns)
    bits = tl.load(weight + row * columns + column, mask=inside, other=0).to(tl.int32)
    # With its exponent and mantissa moved into a float16's fields, each value is 256 times too small, subnormals too.
    half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
    value = tl.where((bits & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    scale_index = row // BLOCK_ROWS * (columns // BLOCK_COLUMNS) + column // BLOCK_COLUMNS
    scale = tl.load(scales + scale_index, mask=inside, other=0.0)
    tl.store(result + row * columns + column, value * scale, mask=inside)
