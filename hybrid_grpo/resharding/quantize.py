"""Converts stored matrices to FP8 and back, one slice at a time as they are read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hybrid_grpo.models.fp8 import BLOCK, FP8
from hybrid_grpo.resharding.transfer import Sliceable

# For a Transfer that quantises. A slice's whole rows are held in float32, which may be TP times as much.
QUANTIZE_BUCKET_BYTES = 2**23
ALL = slice(None)


@dataclass(frozen=True)
class RowScales:
    """The [rows, 1] scales of a stored matrix. Each is computed from a whole row, so no layout changes it."""

    matrix: Sliceable
    device: torch.device

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        return _row_scales(self.matrix[index[0], ALL].to(self.device))


@dataclass(frozen=True)
class QuantizedRows:
    """A stored matrix in FP8, divided by its `RowScales`."""

    matrix: Sliceable
    device: torch.device

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        rows = self.matrix[index[0], ALL].to(self.device)
        return rows[:, index[1]].to(torch.float32, copy=True).div_(_row_scales(rows)).to(FP8)


def _row_scales(rows: Tensor) -> Tensor:
    """Return the scales that map each row's largest magnitude to FP8's. A row of zeros gets a tiny positive scale."""
    lowest, highest = rows.aminmax(dim=1, keepdim=True)
    largest = torch.maximum(-lowest, highest).float()
    # Given a Python number, a GPU would multiply by its reciprocal, and round some weights unlike a CPU.
    return (largest / torch.full_like(largest, torch.finfo(FP8).max)).clamp_(min=torch.finfo(torch.float32).tiny)


@dataclass(frozen=True)
class WidenedBlocks:
    """A stored block-FP8 matrix in float32."""

    matrix: Sliceable
    scales: Sliceable
    shape: tuple[int, ...]

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        rows, columns = (torch.arange(size)[part] // BLOCK for size, part in zip(self.shape, index, strict=True))
        return self.matrix[index].float().mul_(self.scales[ALL, ALL][rows][:, columns])
