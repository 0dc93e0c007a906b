"""What differs between the linears of Megatron's local layers and those of Transformer Engine."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import (
    TELayerNormColumnParallelLinear,
    TERowParallelLinear,
)
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, layers
from torch import Tensor, nn

from hybrid_grpo.runtime.extensions import APEX, extension
from hybrid_grpo_kernels.matmul import add_matmul

# Each kind of linear, and its switch for adding the weight's gradient straight into DDP's buffer. They are looked up by
# type(): without Transformer Engine, Megatron's wrappers of its layers are no classes.
FUSION_SWITCHES = {
    ColumnParallelLinear: "gradient_accumulation_fusion",
    RowParallelLinear: "gradient_accumulation_fusion",
    TELayerNormColumnParallelLinear: "fuse_wgrad_accumulation",
    TERowParallelLinear: "fuse_wgrad_accumulation",
}


def is_linear(module: nn.Module) -> bool:
    return type(module) in FUSION_SWITCHES


def splits_inputs(linear: nn.Module) -> bool:
    return type(linear) in (RowParallelLinear, TERowParallelLinear)


def weight_input(linear: nn.Module, inputs: Tensor) -> Tensor:
    """What the weight multiplies. A linear with a norm fused into it keeps that to itself, so it is computed again."""
    norm = getattr(linear, "layer_norm_weight", None)
    return inputs if norm is None else F.rms_norm(inputs, norm.shape, norm, linear.eps)  # type: ignore[arg-type]


def fuse_gradient_accumulation(model: nn.Module) -> None:
    """A linear's weight gradient is then neither rounded to bfloat16 nor stored before it is added.

    Megatron's own switch refuses to work without apex, to which its local linears leave that one product, by this name
    in their module. apex's may round float32.
    """
    if not (extension(APEX).is_active and next(model.parameters()).dtype == torch.bfloat16):
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate)
    for linear in filter(is_linear, model.modules()):
        setattr(linear, FUSION_SWITCHES[type(linear)], True)


def _accumulate(inputs: Tensor, output_grad: Tensor, total: Tensor) -> None:
    add_matmul(total, output_grad.T, inputs)
