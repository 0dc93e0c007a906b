"""Lets the unmodified Megatron-Core run on a CPU. Never installed on a GPU.

Megatron names the CUDA device, its streams and its generator directly. Its modules get a `torch` in which those mean
the CPU; no model, schedule or optimizer arithmetic is replaced, and the rest of the process keeps the real `torch`.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import ModuleType
from typing import Any

import torch
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.tensor_parallel import random as megatron_random


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        self._module = module
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Stream:
    """A stand-in for a CUDA stream and its events. CPU work is done when its call returns, so nothing waits."""

    def wait_stream(self, other: "_Stream | None" = None) -> None:
        return None

    wait = synchronize = wait_stream

    def record_event(self) -> "_Stream":
        return self


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a tensor factory so that the device "cuda" means the CPU."""

    def create(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return create


def _tensor_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return `tensor.type()`, but a CUDA type's name to Megatron's optimizers, which accept no other."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    if isinstance(result, str) and sys._getframe(1).f_globals.get("__name__", "").startswith("megatron.core.optimizer"):
        return result.replace("torch.", "torch.cuda.")
    return result


def _offload_all_parameters(sort: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the CPU optimizer's `sort` so that the model's parameters report `is_cuda`. It offloads only those."""

    def sort_as_on_a_gpu(optimizer: HybridDeviceOptimizer, fraction: float) -> Any:
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        replaced = {"is_cuda": property(lambda tensor: id(tensor) in own), "pin_memory": lambda tensor: tensor}
        for name, value in replaced.items():
            setattr(torch.Tensor, name, value)
        try:
            return sort(optimizer, fraction)
        finally:
            for name in replaced:
                delattr(torch.Tensor, name)  # uncovers the base class's

    return sort_as_on_a_gpu


@cache
def install() -> None:
    """Patch Megatron's modules for the CPU. Call it after they are imported."""
    # Stands in for the CUDA generator, which recomputation saves and restores. Nothing draws from it: dropout is 0.
    generator = torch.Generator()
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=lambda: None,
        is_current_stream_capturing=lambda: False,
        current_stream=_Stream,
        Stream=_Stream,
        stream=lambda stream: nullcontext(),
        manual_seed=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("zeros", "ones", "tensor")}
    cpu_torch = _Overlay(torch, cuda=cuda, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = cpu_torch
    # Private, and the only two places where the RNG tracker and recomputation reach the generator.
    megatron_random._get_cuda_rng_state = lambda *args, **kwargs: generator.get_state()
    megatron_random._set_cuda_rng_state = lambda state, *args, **kwargs: generator.set_state(state)
    sort = HybridDeviceOptimizer._get_sub_optimizer_param_groups  # private
    HybridDeviceOptimizer._get_sub_optimizer_param_groups = _offload_all_parameters(sort)
    # Methods can't be replaced for Megatron alone.
    torch.Tensor.cuda = lambda tensor: tensor  # type: ignore[method-assign, assignment, misc]
    torch.Tensor.type = _tensor_type  # type: ignore[method-assign, assignment]
