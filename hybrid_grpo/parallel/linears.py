"""What differs between the linears of Megatron's local layers and those of Transformer Engine."""

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import (
    TEColumnParallelLinear,
    TELayerNormColumnParallelLinear,
    TERowParallelLinear,
)
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from hybrid_grpo.runtime.extensions import APEX, TRANSFORMER_ENGINE, extension

# For each package, the linears whose weight gradients it can add straight into DDP's buffer, and their switch for that.
ACCUMULATORS = {
    APEX: ((ColumnParallelLinear, RowParallelLinear), "gradient_accumulation_fusion"),
    TRANSFORMER_ENGINE: (
        (TEColumnParallelLinear, TELayerNormColumnParallelLinear, TERowParallelLinear),
        "fuse_wgrad_accumulation",
    ),
}
# Compared by type(): without Transformer Engine, Megatron's wrappers of its layers are no classes.
_LINEARS = [kind for kinds, _ in ACCUMULATORS.values() for kind in kinds]


def is_linear(module: nn.Module) -> bool:
    return type(module) in _LINEARS


def splits_inputs(linear: nn.Module) -> bool:
    return type(linear) in (RowParallelLinear, TERowParallelLinear)


def weight_input(linear: nn.Module, inputs: Tensor) -> Tensor:
    """What the weight multiplies. A linear with a norm fused into it keeps that to itself, so it is computed again."""
    norm = getattr(linear, "layer_norm_weight", None)
    return inputs if norm is None else F.rms_norm(inputs, norm.shape, norm, linear.eps)  # type: ignore[arg-type]


def fuse_gradient_accumulation(model: nn.Module) -> None:
    """Saves a temporary and a pass over it, for each weight and micro-batch. Call it on a model that DDP has wrapped.

    Megatron's own switch demands apex for the output layer, even with Transformer Engine, and that layer never runs
    here. float32 stays unfused, because apex's product may round it.
    """
    for package, (kinds, switch) in ACCUMULATORS.items():
        for linear in model.modules() if extension(package).is_active else ():
            if type(linear) in kinds and linear.weight.requires_grad and linear.weight.dtype == torch.bfloat16:
                setattr(linear, switch, True)
