"""Tile sizes for each GPU, the number of tokens in a chunk, and the scratch memory that a chunk takes."""

from typing import NamedTuple

import torch

from hybrid_grpo_kernels.backend import resolve_backend


class Tiling(NamedTuple):
    """How the first GEMM is tiled.

    The values come from a table instead of an autotuner: the tile's width sets the order of the sums, so it must not
    vary between runs. `benchmarks/loss_kernels.py` times the alternatives.
    """

    tokens: int
    columns: int
    depth: int  # of the hidden dimension in one step; divides MAX_DEPTH
    warps: int
    stages: int
    tma: bool = False
    # Persistent programs per multiprocessor, which load a tile while they reduce the last. 0: one program per tile.
    resident: int = 0
    group: int = 16  # tiles of tokens that cross the vocabulary together, sharing each tile of the weight in L2


MAX_DEPTH = 64
MIN_COLUMNS, MAX_COLUMNS = 128, 256  # on a GPU

HOPPER = Tiling(128, 256, 64, warps=8, stages=3, tma=True, resident=1)
AMPERE = Tiling(128, 128, 64, warps=4, stages=3)  # Two programs fit an A100: one multiplies while the other reduces.
PORTABLE = AMPERE._replace(warps=8)  # fits the registers and the 99 KiB of shared memory of any later card
FLOAT32 = Tiling(64, 128, 16, warps=8, stages=2)  # no tensor cores, which would round to TF32
INTERPRETED = Tiling(64, 512, 64, warps=4, stages=1)  # The interpreter pays per step, whatever its size.

BY_CAPABILITY = {(8, 0): AMPERE, (9, 0): HOPPER}


# Bounds on what a chunk stores for its logits. Each chunk reads and rewrites the whole weight gradient, so a GPU wants
# thousands of tokens in it; a CPU gains nothing from that.
GPU_CHUNK_BYTES = 1280 * 2**20
CPU_CHUNK_BYTES = 128 * 2**20
MAX_CHUNK_TOKENS = 4096
_GEMM_TILE = 128  # tokens
_TOKEN_BYTES = 256  # a chunk's vectors: the partials of up to eight ranks, and the objective's temporaries


def choose_tiling(device: torch.device, dtype: torch.dtype) -> Tiling:
    if device.type == "cpu":
        return INTERPRETED
    if dtype == torch.float32:
        return FLOAT32
    return BY_CAPABILITY.get(torch.cuda.get_device_capability(device), PORTABLE)


def default_chunk_tokens(
    rows: int, device: torch.device, dtype: torch.dtype = torch.float32, backend: str = "auto"
) -> int:
    """Return the tokens per chunk for a weight of `rows` rows.

    The result is the same with and without gradients, which keeps the two passes bit-identical.
    """
    logit_bytes = dtype.itemsize if resolve_backend(backend, device) == "triton" else 4
    fitting = (CPU_CHUNK_BYTES if device.type == "cpu" else GPU_CHUNK_BYTES) // (logit_bytes * rows)
    return min(MAX_CHUNK_TOKENS, fitting - fitting % _GEMM_TILE or max(fitting, 1))


def scratch_bytes(
    tokens: int, rows: int, hidden_size: int, dtype: torch.dtype, device: torch.device, backend: str, gradients: bool
) -> int:
    """Return a close upper bound on the memory of the fused loss, or without `gradients`, of `token_stats`.

    It excludes the arguments, which are assumed to be contiguous, and the results.
    """
    chunk = min(tokens, default_chunk_tokens(rows, device, dtype, backend))
    on_cpu = device.type == "cpu"
    widening = 4 if on_cpu and dtype != torch.float32 else 0  # bytes for each element of a PyTorch GEMM's operands
    if resolve_backend(backend, device) == "triton":
        narrowest, widest = (INTERPRETED.columns,) * 2 if on_cpu else (MIN_COLUMNS, MAX_COLUMNS)
        kept = dtype.itemsize * chunk * _round_up(rows, widest) if gradients else 0
        forward = kept + 12 * chunk * _round_up(rows, narrowest) // narrowest
        if hidden_size % MAX_DEPTH:
            forward += dtype.itemsize * (chunk + rows) * _round_up(hidden_size, MAX_DEPTH)
    else:
        kept = dtype.itemsize * chunk * rows
        forward = 4 * chunk * rows + max(4 * chunk * rows, widening * (chunk + rows) * hidden_size)
    backward = kept + 4 * chunk * hidden_size + widening * rows * (chunk + hidden_size) if gradients else 0
    return max(forward, backward) + _TOKEN_BYTES * chunk


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
