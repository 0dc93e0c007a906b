"""Has vLLM give up its GPU memory while the trainer works. What is mapped again has its old address."""

from contextlib import suppress
from typing import Any

import torch

from hybrid_grpo.rollout.wakefulness import CACHE, WEIGHTS
from hybrid_grpo.runtime.memory import count_unmapped


class EngineMemory:
    """What `level` releases: at 0 nothing, with shared weights the KV cache, and otherwise the weights too."""

    def __init__(self, engine: Any, level: int, shared: bool, device: torch.device) -> None:
        self._engine, self._level, self._device = engine, level, device
        self._tags = set() if level == 0 else {CACHE} if shared else {CACHE, WEIGHTS}
        self._released: set[str] = set()
        # At level 2 vLLM drops parameters alone. LoRA's buffers and RoPE's tables wait on the host, as at level 1.
        self.drops_weights = level == 2 and not shared

    def release(self) -> None:
        if self._released == self._tags:
            return
        if WEIGHTS in self._tags:
            self._engine.sleep(self._level)
        else:
            self._engine.sleep(0)  # only pauses the scheduler, as the release demands
            self._engine.release_kv_cache_memory()
        self._released = set(self._tags)
        self._count()

    def restore(self, tag: str) -> None:
        """vLLM first returns torch's cached blocks to the driver, so what the trainer has freed is enough."""
        if tag not in self._released:
            return
        try:
            self._engine.wake_up([tag])
        except RuntimeError as error:
            if "out of memory" in str(error):  # vLLM's allocator asks the driver itself, and has no class for this
                raise torch.OutOfMemoryError(f"vLLM can't take back its {tag}: {error}") from error
            raise
        self._released.remove(tag)
        self._count()

    def restore_for_shutdown(self) -> None:
        """Freeing what is asleep makes vLLM unmap it a second time, which the driver refuses."""
        with suppress(torch.OutOfMemoryError):  # the work is done, so this is no reason to fail
            self.restore(WEIGHTS)
            self.restore(CACHE)

    def _count(self) -> None:
        """Relies on the allocator's table of its allocations, whose handles are (device, size, address, ...)."""
        if self._device.type == "cuda":
            from vllm.device_allocator import get_mem_allocator_instance

            allocations = get_mem_allocator_instance().pointer_to_data.values()
            count_unmapped(self._device, sum(each.handle[1] for each in allocations if each.is_asleep))
