"""How the first GEMM is cut up on each kind of card.

A table rather than an autotuner: the tile's width sets the order of the sums, so it must not vary between runs.
`benchmarks/loss_kernels.py` times the alternatives.
"""

from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    tokens: int
    columns: int
    depth: int  # of the hidden dimension in one step; divides MAX_DEPTH
    warps: int
    stages: int
    tma: bool = False
    # Programs that stay on each multiprocessor, loading a tile while they reduce the last. 0: a program for each tile.
    resident: int = 0
    group: int = 16  # tiles of tokens that cross the vocabulary together, sharing each tile of the weight in L2


MAX_DEPTH = 64
MIN_COLUMNS, MAX_COLUMNS = 128, 256  # on a GPU

HOPPER = Tiling(128, 256, 64, warps=8, stages=3, tma=True, resident=1)
AMPERE = Tiling(128, 128, 64, warps=4, stages=3)  # Two programs fit an A100: one multiplies while the other reduces.
PORTABLE = AMPERE._replace(warps=8)  # fits the registers and the 99 KiB of shared memory of any later card
FLOAT32 = Tiling(64, 128, 16, warps=8, stages=2)  # no tensor cores, which would round to TF32
INTERPRETED = Tiling(64, 512, 64, warps=4, stages=1)  # Its time goes by steps, whatever their size.

BY_CAPABILITY = {(8, 0): AMPERE, (9, 0): HOPPER}


def choose_tiling(device: torch.device, dtype: torch.dtype) -> Tiling:
    if device.type == "cpu":
        return INTERPRETED
    if dtype == torch.float32:
        return FLOAT32
    return BY_CAPABILITY.get(torch.cuda.get_device_capability(device), PORTABLE)
