"""Frees GPU memory and offloads weights to the CPU.

Only the storages are resized. The tensors stay the same objects, so every view of them, in DDP or elsewhere, survives.
"""

import mmap
import weakref
from collections.abc import Iterable

import torch
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from torch import Tensor

from hybrid_grpo.resharding.layout import Weights


class FreeableStorage:
    """The storages of some tensors, which can be freed and allocated again.

    Their addresses change, so never use this on weights that vLLM shares.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors)
        self.sizes = {storage: storage.nbytes() for storage in storages}  # storages hash by identity
        self.is_released = False

    def release(self) -> None:
        if not self.is_released:
            for storage in self.sizes:
                storage.resize_(0)
            # A freed block that stays in torch's cache is split for other tensors. A long-lived one, such as cuBLAS's
            # workspace, then pins the entire block, and reallocate() has to allocate a second block.
            torch.cuda.empty_cache()
        self.is_released = True

    def reallocate(self) -> None:
        """Allocate the storages again. Their contents are undefined."""
        if self.is_released:
            for storage, size in self.sizes.items():
                storage.resize_(size)
        self.is_released = False


class CpuOffload:
    """Moves weights to CPU memory while something else needs the GPU, and back."""

    def __init__(self, weights: Weights) -> None:
        self._device = FreeableStorage(weights.tensors.values())
        self._cpu = {storage: _allocate_pinned(size, storage.device) for storage, size in self._device.sizes.items()}
        self._version: int | None = None
        # CPU views of what offload() last saved, with the same layout as on the device.
        self.tensors = {
            name: self._cpu[t.untyped_storage()].view(t.dtype).as_strided(t.shape, t.stride(), t.storage_offset())
            for name, t in weights.tensors.items()
        }

    def offload(self, version: int = 0) -> None:
        """Free the weights' GPU memory. They are copied only if `version` is new, so frozen weights are copied once."""
        if version != self._version:
            for storage, buffer in self._cpu.items():
                buffer.untyped_storage().copy_(storage)
            self._version = version
        self._device.release()

    def onload(self) -> None:
        """Copy the weights back to the GPU, if they are offloaded."""
        if self._device.is_released:
            self._device.reallocate()
            for storage, buffer in self._cpu.items():
                storage.copy_(buffer.untyped_storage(), non_blocking=True)


class PinnedAdamBuffers:
    """Moves the master weights and the gradients of Megatron's CPU optimizer into pinned memory, while this lives.

    Only copies to and from pinned memory overlap with Adam. Relies on the optimizer's table of gradient buffers.
    """

    def __init__(self, optimizer: HybridDeviceOptimizer, device: torch.device) -> None:
        masters = list(optimizer.cpu_copys_map_gpu_param)
        sizes = [master.numel() for master in masters]
        self._buffer = _allocate_pinned(2 * sum(sizes) * torch.float32.itemsize, device)
        weights, gradients = (half.split(sizes) for half in self._buffer.view(torch.float32).chunk(2))
        for master, weight, gradient in zip(masters, weights, gradients, strict=True):
            master.data = weight.copy_(master.detach())
            optimizer.cpu_copy_map_grad[master] = gradient


def _allocate_pinned(size: int, device: torch.device) -> Tensor:
    """Allocate CPU memory, pinned if `device` is a GPU.

    torch's pinned allocator would round the size up to a power of two. The buffer gets its own pages from mmap, because
    CUDA locks entire pages.
    """
    buffer = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    if device.type == "cuda":
        runtime = torch.cuda.cudart()
        if int(status := runtime.cudaHostRegister(buffer.data_ptr(), size, 0)):
            raise MemoryError(f"CUDA could not pin {size / 2**30:.1f} GiB of CPU memory (error {int(status)})")
        weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False
    return buffer
