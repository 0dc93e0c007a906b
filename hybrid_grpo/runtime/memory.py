"""What a rank's device has used, a GPU's memory or on a CPU the host's, and what to say when it runs out."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

import torch

from hybrid_grpo.runtime.errors import UserError

_SPLIT = "split the model further with --tensor_model_parallel_size or --pipeline_model_parallel_size"
_CACHE = "Lower --vllm_kv_cache_gb or --vllm_gpu_memory_utilization"
# How torch's CUDA allocator, vLLM's, NCCL and torch's CPU allocator put it.
_SIGNS = ("out of memory", "can't allocate memory")


class Phase(Enum):
    """What was going on, and what to change."""

    LOAD = "loading the model", f"Use --tuner_type lora or --offload_optimizer true, or {_SPLIT}"
    SAMPLER = "starting the sampler", f"{_CACHE}, or pass --offload_model true or --vllm_enforce_eager true"
    SYNC = "sending weights to the sampler", "Pass --offload_model true, or lower --sync_bucket_mb"
    SAMPLE = "sampling", f"{_CACHE}, or pass --offload_model true"
    PASS = "training", "Lower --micro_batch_tokens, or pass --gradient_checkpointing true or --sleep_level 1"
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


def peak_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.max_memory_allocated(device)
