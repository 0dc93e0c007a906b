"""CUDA graphs. A graph repeats the kernels that it captured, on the same addresses and without any Python between."""

import weakref
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only

from tests.support.simulated_gpu.state import SimulatedGpuError, caller, gpu_of, on_plain_cpu, state, tensors_in


class Graph:
    def __init__(self, *args, **kwargs):
        self.reset()

    def reset(self):
        self._launches = []
        self._pool = set()  # the storages that the capture allocated
        self._addresses = {}  # of all other memory that the graph uses, which it does not keep alive

    def capture_begin(self, pool=None):
        """Unlike a real capture, this one also runs the kernels."""
        state.graphs["captured"] += 1
        state.capture = self

    def capture_end(self):
        state.capture = None

    def record(self, function, args, kwargs, result, created):
        self._pool.update(tensor.untyped_storage() for tensor in created)
        with on_plain_cpu():
            args, kwargs, result = tree_map_only(torch.Tensor, self._at_fixed_address, (args, kwargs, result))
        self._launches.append((function, args, kwargs, tensors_in([result])))

    def replay(self):
        state.graphs["replayed"] += 1
        for address, (reference, user) in self._addresses.items():
            storage = reference()
            if storage is None or storage.data_ptr() != address or getattr(storage, "is_unmapped", False):
                raise SimulatedGpuError(f"a CUDA graph reads memory that has moved or is released, captured at {user}")
        with on_plain_cpu(), torch.inference_mode():
            for function, args, kwargs, outputs in self._launches:
                result = function(*args, **kwargs)
                for output, value in zip(outputs, tensors_in([result]), strict=True):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)

    def _at_fixed_address(self, tensor):
        """Return a tensor that, like a kernel's argument, is only an address."""
        if gpu_of(tensor) is None and not tensor.dim():
            return tensor.clone()  # a CPU scalar is passed by value
        storage = tensor.untyped_storage()
        if storage not in self._pool and storage.nbytes():
            self._addresses.setdefault(storage.data_ptr(), (weakref.ref(storage), caller()))
        memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
        return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def capture(graph, *args, **kwargs):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def install():
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        graph=capture,
        graph_pool_handle=lambda: (0, 1),
        is_current_stream_capturing=lambda: state.capture is not None,
    )
