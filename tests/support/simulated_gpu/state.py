"""What the parts of the simulation share: which storages are on a GPU, the open graph capture, and the counters."""

import os
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.simulated_gpu import COUNT_VARIABLE

GPU_COUNT = int(os.environ[COUNT_VARIABLE])
MEMORY_BYTES = 85_520_809_984  # as an H100 reports it
CPU = torch.device("cpu")
CALLERS = ("/hybrid_grpo/", "/hybrid_grpo_kernels/", "/megatron/", "/vllm/", "/transformers/")


class SimulatedGpuError(RuntimeError):
    """On a GPU, this would have crashed or given a wrong result."""


@dataclass
class State:
    current_device: int = 0
    capture: object = None  # the CUDA graph that is being captured
    pools: list = field(default_factory=list)  # open memory pools; the innermost gets new storages
    in_kernel: bool = False  # a replaced kernel is running, and sees plain CPU tensors
    syncs: Counter = field(default_factory=Counter)  # host syncs, by the line that caused them
    kernels: Counter = field(default_factory=Counter)  # launches of compiled and Triton kernels
    collectives: Counter = field(default_factory=Counter)  # NCCL's
    graphs: Counter = field(default_factory=Counter)


state = State()


def gpu_of(tensor):
    """Return the index of the GPU that holds the tensor, or None."""
    if not torch._C._has_storage(tensor):
        return None
    return getattr(tensor.untyped_storage(), "gpu", None)


def put_on(tensor, gpu):
    """Mark a new tensor's storage as memory of a GPU."""
    storage = tensor.untyped_storage()
    if not hasattr(storage, "gpu") and not tensor.is_meta:
        storage.gpu = gpu
        if state.pools:
            state.pools[-1].add(storage)
    return tensor


def gpu_index(device):
    """Return the GPU that a `device` argument names, or None for any other device."""
    if device is None or isinstance(device, int):
        return device
    device = torch.device(device)
    if device.type != "cuda":
        return None
    return state.current_device if device.index is None else device.index


def tensors_in(values):
    """Return the tensors among nested lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def caller():
    """Return the innermost line of the product or of an engine, as "package/file.py:line"."""
    frame = sys._getframe(1)
    while frame:
        path = frame.f_code.co_filename
        for package in CALLERS:
            if package in path:
                return f"{path[path.rindex(package) + 1 :]}:{frame.f_lineno}"
        frame = frame.f_back
    return "outside the product"


def count_sync():
    if state.capture:
        raise SimulatedGpuError(f"host sync during CUDA graph capture, at {caller()}")
    state.syncs[caller()] += 1


def check_memory(name, tensors):
    """Raise if a GPU tensor's memory is freed, or unmapped by vLLM's sleep."""
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if getattr(storage, "is_unmapped", False) or (tensor.numel() and not storage.nbytes()):
            raise SimulatedGpuError(f"{name} uses released GPU memory, at {caller()}")


@contextmanager
def on_plain_cpu():
    """Run the block with the simulation off."""
    outer, state.in_kernel = state.in_kernel, True
    try:
        with _disable_current_modes():
            yield
    finally:
        state.in_kernel = outer


def unless_plain(original):
    """Decorate a replacement for a method of Tensor, so that kernels and Dynamo's fake tensors keep `original`."""

    def decorate(replacement):
        @wraps(replacement)
        def choose(tensor, *args, **kwargs):
            is_plain = torch.compiler.is_dynamo_compiling() or state.in_kernel or isinstance(tensor, FakeTensor)
            return (original if is_plain else replacement)(tensor, *args, **kwargs)

        return choose

    return decorate
