"""What a rank's device has used, a GPU's memory or on a CPU the host's, and what to say when it runs out."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

import torch

from hybrid_grpo.errors import UserError

_SPLIT = "split the model further with --tensor_model_parallel_size or --pipeline_model_parallel_size"
_CACHE = "Lower --vllm_kv_cache_gb or --vllm_gpu_memory_utilization"
# How torch's CUDA allocator, vLLM's, NCCL and torch's CPU allocator put it.
_SIGNS = ("out of memory", "can't allocate memory")
NCCL_ROOM = 2 * 2**30


class Phase(Enum):
    """What was going on, and what to change."""

    LOAD = "loading the model", f"Use --tuner_type lora or --offload_optimizer true, or {_SPLIT}"
    SAMPLER = "starting the sampler", f"{_CACHE}, or pass --offload_model true or --vllm_enforce_eager true"
    SYNC = "sending weights to the sampler", "Pass --offload_model true, or lower --sync_bucket_mb"
    SAMPLE = "sampling", f"{_CACHE}, or pass --offload_model true"
    PASS = (
        "training",
        "Lower --micro_batch_tokens, or pass --gradient_checkpointing true or --sleep_level 1. If one sequence is too "
        "long, raise --context_parallel_size",
    )
    UPDATE = "updating the weights", f"Pass --offload_optimizer true or --sleep_level 1, or {_SPLIT}"


@contextmanager
def explaining_memory(phase: Phase) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(sign in str(error).lower() for sign in _SIGNS):
            raise
        doing, fix = phase.value
        cause = str(error).partition("\n")[0] or "the host has none left"
        raise UserError(
            f"Out of memory while {doing}. {fix}; `hybrid-grpo plan` shows each phase. ({cause})"
        ) from error


def leave_room_for_nccl(device: torch.device) -> None:
    """NCCL allocates as it first uses a group, and fails where torch's unused blocks have filled the GPU by then."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < NCCL_ROOM:
        torch.cuda.empty_cache()


@dataclass
class _GpuUse:
    peak: int = 0
    unmapped: int = 0


_GPU = _GpuUse()  # one per process, like torch's own counters


def peak_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    _GPU.peak = max(_GPU.peak, torch.cuda.max_memory_allocated(device) - _GPU.unmapped)
    return _GPU.peak


def count_unmapped(device: torch.device, size: int) -> None:
    """From now on `size` bytes of tensors have no memory. torch goes on counting what vLLM puts to sleep."""
    peak_bytes(device)
    torch.cuda.reset_peak_memory_stats(device)
    _GPU.unmapped = size
