"""Counts the bytes of tensor storage that are alive. Unlike resident memory, it sees a copy that is never written."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Of the storages that operators return while it is active, at their current sizes."""

    def __init__(self):
        super().__init__()
        self.peak, self._storages = 0, weakref.WeakSet()

    @property
    def now(self):
        return sum(storage.nbytes() for storage in self._storages)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and not tensor._is_zerotensor():
                storage = tensor.untyped_storage()
                if storage not in self._storages:
                    self._storages.add(storage)
                    self.peak = max(self.peak, self.now)
        return result
