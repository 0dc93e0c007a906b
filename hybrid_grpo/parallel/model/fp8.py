"""Stores a frozen model's projections in FP8, and widens one of them for each matrix product.

An FP8 weight is its module's usual parameter, and has its scales as the attribute `scales`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hybrid_grpo.models.fp8 import FP8, SCALES
from hybrid_grpo.resharding.layout import Shape
from hybrid_grpo_kernels.widen import widen


def widened(weight: Any, dtype: torch.dtype) -> Tensor:
    """Return an FP8 weight's values as a new matrix of `dtype`. Any other weight is returned as it is."""
    return widen(weight.detach(), weight.scales, dtype) if weight.dtype == FP8 else weight


@contextmanager
def without_matrices() -> Iterator[None]:
    """Free each matrix as soon as a module registers it, and keep only its shape and device for `allocate`.

    Megatron creates its weights in the run's dtype, and together they would take twice the FP8 model's memory.
    """

    def free(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if parameter.dim() == 2:
            parameter.data = parameter.new_zeros(()).expand(parameter.shape)

    with register_module_parameter_registration_hook(free):
        yield


def allocate(
    parameters: Mapping[str, Any], shapes: Mapping[str, Shape], dtypes: Mapping[str, torch.dtype]
) -> dict[str, Tensor]:
    """Freeze the parameters of a model built `without_matrices`, and give each its memory and dtype.

    Returns the new scales. All arguments and the result are by local name.
    """
    scales = {}
    for name, parameter in parameters.items():
        parameter.requires_grad_(False)
        parameter.data = torch.empty(parameter.shape, dtype=dtypes[name], device=parameter.device)
        if dtypes[name] == FP8:
            parameter.scales = torch.zeros(shapes[name + SCALES], dtype=torch.float32, device=parameter.device)
            scales[name + SCALES] = parameter.scales
    return scales
