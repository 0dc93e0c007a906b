"""The adapters that vLLM can serve. Nothing here imports vLLM, so the checks can run before weights load."""

from hybrid_grpo.runtime.errors import UserError

SLOT_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values of vLLM's max_lora_rank


def slot_rank(rank: int) -> int:
    """The rank for which vLLM allocates an adapter. What the adapter leaves of it stays zero."""
    if rank > SLOT_RANKS[-1]:
        raise UserError(
            f"--lora_rank {rank} is above {SLOT_RANKS[-1]}, the most that vLLM serves. "
            "Lower it, or pass --tuner_type full or --use_vllm false."
        )
    return next(size for size in SLOT_RANKS if size >= rank)


def check_vllm_lora(rank: int, *, float32: bool, on_gpu: bool) -> None:
    slot_rank(rank)
    if float32 and on_gpu:
        raise UserError(
            "vLLM's LoRA kernels for GPUs don't take float32. Pass --torch_dtype bfloat16, or --use_vllm false."
        )
