"""Counts tensor storage. Unlike resident memory, that shows a copy which is never written."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """Of the results that are no view of an argument: all their bytes, and the most that were alive at once."""

    def __init__(self):
        super().__init__()
        self.total = self.peak = 0
        self._live = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for storage in _storages(result) - _storages((args, kwargs)):
            self._live.add(storage)
            self.total += storage.nbytes()
            self.peak = max(self.peak, sum(live.nbytes() for live in self._live))
        return result


def _storages(tree):
    tensors = (leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf))
    return {tensor.untyped_storage() for tensor in tensors if not tensor.is_meta and not tensor._is_zerotensor()}
