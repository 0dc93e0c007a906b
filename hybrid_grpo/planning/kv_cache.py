"""The size of vLLM's KV cache, which stays allocated beside the trainer."""

from math import ceil, prod

from hybrid_grpo.models.architecture import Architecture
from hybrid_grpo.resharding.model_layouts import sampler_seats, sharded_layout
from hybrid_grpo.runtime.errors import UserError

BLOCK_TOKENS = 128  # a multiple of the block size of every attention backend
CACHE_SHARE = 0.5  # of the spare memory; the rest is for both engines' activations
GIB = 2**30


def kv_cache_bytes(
    architecture: Architecture, *, tp_size: int, itemsize: int, sequences: int, max_tokens: int, free_bytes: int
) -> int:
    """Per rank: room for all of a replica's sequences at once, as far as memory allows.

    `free_bytes` is what the trainer leaves, before vLLM has its weights.
    """
    dims = architecture.dims
    shapes = sharded_layout(architecture, sampler_seats(dims, 1, tp_size)).local_shapes[0]
    weights = sum(map(prod, shapes.values())) * itemsize
    block = BLOCK_TOKENS * 2 * dims.layers * max(dims.kv_heads // tp_size, 1) * dims.head_dim * itemsize
    sequence = ceil(max_tokens / BLOCK_TOKENS) * block
    affordable = int((free_bytes - weights) * CACHE_SHARE)
    if affordable < sequence + block:  # vLLM keeps one block for itself
        raise UserError(
            f"The trainer leaves {max(free_bytes, 0) / GIB:.1f} GiB per rank, too little for vLLM's weights "
            f"({weights / GIB:.1f} GiB) and a KV cache of {max_tokens} tokens. Use more GPUs, raise "
            "--vllm_tensor_parallel_size and --tensor_model_parallel_size, or pass --beta 0 to drop the reference."
        )
    return min(sequences * sequence + block, affordable)
