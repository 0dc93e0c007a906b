"""How many tokens a chunk holds, and the memory that takes. Nothing here touches a device."""

import torch

from hybrid_grpo_kernels.backends import resolve_backend
from hybrid_grpo_kernels.tilings import INTERPRETED, MAX_COLUMNS, MAX_DEPTH, MIN_COLUMNS

# Bounds on what a chunk stores for its logits. Each chunk reads and rewrites the whole weight gradient, so a GPU wants
# thousands of tokens in it; a CPU gains nothing from that.
GPU_CHUNK_BYTES = 1280 * 2**20
CPU_CHUNK_BYTES = 128 * 2**20
MAX_CHUNK_TOKENS = 4096
_GEMM_TILE = 128  # tokens
_TOKEN_BYTES = 256  # a chunk's vectors: the partials of up to eight ranks, and the objective's temporaries


def default_chunk_tokens(
    rows: int, device: torch.device, dtype: torch.dtype = torch.float32, backend: str = "auto"
) -> int:
    """For a weight of `rows` rows. It is the same with and without gradients, which keeps their results identical."""
    logit_bytes = dtype.itemsize if resolve_backend(backend, device) == "triton" else 4
    fitting = (CPU_CHUNK_BYTES if device.type == "cpu" else GPU_CHUNK_BYTES) // (logit_bytes * rows)
    return min(MAX_CHUNK_TOKENS, fitting - fitting % _GEMM_TILE or max(fitting, 1))


def scratch_bytes(
    tokens: int, rows: int, hidden_size: int, dtype: torch.dtype, device: torch.device, backend: str, gradients: bool
) -> int:
    """A close upper bound on what `sweep` or `coupled_sweep` holds at once, or without `gradients`, `token_stats`.

    It leaves out the arguments, which are taken to be contiguous, and the results.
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
