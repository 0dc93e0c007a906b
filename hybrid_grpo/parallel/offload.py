"""Frees device memory under tensors that stay in place, so that every view of them, in DDP or elsewhere, survives."""

import mmap
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from hybrid_grpo.resharding.layout import Weights


class FreeableStorage:
    """The storages of some tensors. A regrown one is at a new address, so never use it on weights that vLLM shares."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors)
        self.sizes = {storage: storage.nbytes() for storage in storages}  # storages hash by identity
        self.is_released = False

    def release(self) -> None:
        if not self.is_released:
            for storage in self.sizes:
                storage.resize_(0)
            # Left in torch's cache, a freed block is cut up for other tensors. One that stays, such as cuBLAS's
            # workspace, then holds all of it, and regrow() needs as much again.
            torch.cuda.empty_cache()
        self.is_released = True

    def regrow(self) -> None:
        """What the tensors then hold is undefined."""
        if self.is_released:
            for storage, size in self.sizes.items():
                storage.resize_(size)
        self.is_released = False


class CpuOffload:
    """Weights that wait on the host while something else has the device."""

    def __init__(self, weights: Weights) -> None:
        self._device = FreeableStorage(weights.tensors.values())
        self._host = {storage: _pinned(size, storage.device) for storage, size in self._device.sizes.items()}
        self._version: int | None = None
        # What offload() last saved, laid out as on the device.
        self.tensors = {
            name: self._host[t.untyped_storage()].view(t.dtype).as_strided(t.shape, t.stride(), t.storage_offset())
            for name, t in weights.tensors.items()
        }

    def offload(self, version: int = 0) -> None:
        """Copies only a version that the host lacks, so frozen weights travel to it once."""
        if version != self._version:
            for storage, host in self._host.items():
                host.untyped_storage().copy_(storage)
            self._version = version
        self._device.release()

    def onload(self) -> None:
        if self._device.is_released:
            self._device.regrow()
            for storage, host in self._host.items():
                storage.copy_(host.untyped_storage(), non_blocking=True)


def _pinned(size: int, device: torch.device) -> Tensor:
    """In pages of its own, as CUDA locks whole ones. torch's pinned allocator rounds sizes up to a power of two."""
    host = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    if device.type == "cuda":
        runtime = torch.cuda.cudart()
        if int(status := runtime.cudaHostRegister(host.data_ptr(), size, 0)):
            raise MemoryError(f"CUDA could not pin {size / 2**30:.1f} GiB of host memory (error {int(status)})")
        weakref.finalize(host, runtime.cudaHostUnregister, host.data_ptr()).atexit = False
    return host
