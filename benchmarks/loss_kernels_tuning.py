"""The alternatives that `loss_kernels.py` times for the two choices that only a GPU can settle: tiles and chunks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from loss_kernels_methods import Problem, ours

from hybrid_grpo_kernels.softmax_triton import TritonChunk
from hybrid_grpo_kernels.tuning import AMPERE, HOPPER, Tiling, choose_tiling, default_chunk_tokens

CHUNK_TOKENS = (2048, 4096, 8192, 16_384)
TMA_TILINGS = (
    HOPPER._replace(group=8),
    HOPPER._replace(depth=32, stages=6),
    HOPPER._replace(tokens=256, columns=128, group=8),
    HOPPER._replace(columns=128, depth=32, warps=4, stages=5, resident=2),
    AMPERE,
)
POINTER_TILINGS = (
    AMPERE._replace(group=8),
    AMPERE._replace(depth=32, stages=4),
    AMPERE._replace(columns=256, warps=8),
    AMPERE._replace(tokens=256, warps=8, group=8),
)

type Trial = tuple[dict[str, Any], Callable[[], object]]  # what is tried, and a function that does it


def tile_trials(problem: Problem) -> Iterator[Trial]:
    """The first GEMM of one chunk, by cuBLAS and by each tiling. The tiling in use comes first."""
    weight = problem.weight
    tokens = default_chunk_tokens(len(weight), weight.device, weight.dtype, "triton")
    hidden, targets = problem.hidden[:tokens], problem.targets[:tokens]
    yield {"tiling": "cuBLAS"}, partial(torch.mm, hidden, weight.T)
    for tiling in _candidates(choose_tiling(weight.device, weight.dtype)):
        for store in (False, True):
            yield (
                {"tiling": str(tiling), "store": store},
                partial(TritonChunk, hidden, weight, targets, 1.0, store, tiling),
            )


def chunk_trials(problem: Problem) -> Iterator[Trial]:
    for tokens in sorted({min(tokens, len(problem.hidden)) for tokens in CHUNK_TOKENS}):
        yield {"chunk_tokens": tokens, "mode": "trainable"}, partial(ours, problem, "trainable", tokens)


def _candidates(in_use: Tiling) -> tuple[Tiling, ...]:
    return in_use, *(TMA_TILINGS if in_use.tma else POINTER_TILINGS)
