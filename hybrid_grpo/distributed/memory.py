"""Measures a rank's peak memory, and turns out-of-memory errors into advice."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

import torch

from hybrid_grpo.errors import UserError

_SPLIT = "split the model further with --tensor_model_parallel_size or --pipeline_model_parallel_size"
_CACHE = "Lower --vllm_kv_cache_gb or --vllm_gpu_memory_utilization"
# How torch's CUDA and CPU allocators, vLLM's allocator and NCCL report a lack of memory.
_OOM_PHRASES = ("out of memory", "can't allocate memory")
NCCL_ROOM = 2 * 2**30


class Phase(Enum):
    """A phase that can run out of memory: its description, and the flags that reduce its memory."""

    LOAD = "loading the model", f"Use --tuner_type lora or --offload_optimizer true, or {_SPLIT}"
    START_SAMPLER = "starting the sampler", f"{_CACHE}, or pass --offload_model true or --vllm_enforce_eager true"
    SYNC = "sending weights to the sampler", "Pass --offload_model true, or lower --sync_bucket_mb"
    SAMPLE = "sampling", f"{_CACHE}, or pass --offload_model true"
    FORWARD_BACKWARD = (
        "training",
        "Lower --micro_batch_tokens, or pass --gradient_checkpointing true or --sleep_level 1. If one sequence is too "
        "long, raise --context_parallel_size",
    )
    UPDATE = "updating the weights", f"Pass --offload_optimizer true or --sleep_level 1, or {_SPLIT}"


@contextmanager
def explain_oom(phase: Phase) -> Iterator[None]:
    """Turn an out-of-memory error in the block into a UserError with the phase's advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(phrase in str(error).lower() for phrase in _OOM_PHRASES):
            raise
        activity, fix = phase.value
        cause = str(error).partition("\n")[0] or "no CPU memory is left"
        raise UserError(
            f"Out of memory while {activity}. {fix}; `hybrid-grpo plan` shows each phase. ({cause})"
        ) from error


def leave_room_for_nccl(device: torch.device) -> None:
    """Empty torch's cache if the GPU is nearly full. NCCL allocates on a group's first use, outside that cache."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < NCCL_ROOM:
        torch.cuda.empty_cache()


@dataclass
class _GpuUsage:
    peak: int = 0
    unmapped: int = 0


_GPU = _GpuUsage()  # one per process, like torch's own counters


def peak_bytes(device: torch.device) -> int:
    """Return the peak memory of tensors on a GPU, or the process's peak resident memory on a CPU."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    _GPU.peak = max(_GPU.peak, torch.cuda.max_memory_allocated(device) - _GPU.unmapped)
    return _GPU.peak


def count_unmapped(device: torch.device, size: int) -> None:
    """Exclude `size` bytes from the peak from now on. torch still counts the tensors that a sleeping vLLM has freed."""
    peak_bytes(device)
    torch.cuda.reset_peak_memory_stats(device)
    _GPU.unmapped = size
