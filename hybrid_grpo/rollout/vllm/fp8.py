"""A vLLM quantisation method for FP8 weights that stay exactly as the trainer stores them.

vLLM's own `fp8` method has no scales by row, and may choose a backend that repacks the weights (Marlin) or requantises
them in place (DeepGEMM). This one names its kernels, which are vLLM's, and does nothing to the weights after loading.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from vllm import _custom_ops as ops
from vllm.model_executor.kernels.linear import FP8ScaledMMLinearLayerConfig
from vllm.model_executor.kernels.linear.scaled_mm.cutlass import CutlassFp8BlockScaledMMKernel
from vllm.model_executor.kernels.linear.scaled_mm.triton import TritonFp8BlockScaledMMKernel
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend, make_fp8_moe_quant_config
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    GroupShape,
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)

from hybrid_grpo.models.fp8 import BLOCK, FP8, QUANTIZED_MODULE, SCALES, Fp8
from hybrid_grpo.resharding.layout import Weights

METHOD = "hybrid_grpo_fp8"

type Product = Callable[[Any, Tensor, Tensor | None], Tensor]  # of a layer, its input and its bias


def config_overrides(quantization: Fp8 | None) -> dict[str, Any]:
    """Return the values of config.json that make vLLM use this method."""
    if quantization is None:
        return {}
    return {"quantization_config": {"quant_method": METHOD, "in_blocks": quantization.in_blocks}}


@register_quantization_config(METHOD)
class InPlaceFp8Config(QuantizationConfig):
    def __init__(self, in_blocks: bool) -> None:
        super().__init__()
        self.weight_block_size = [BLOCK, BLOCK] if in_blocks else None  # vLLM reads this to choose its custom ops

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "InPlaceFp8Config":
        return cls(config["in_blocks"])

    @classmethod
    def get_name(cls) -> Any:
        return METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]  # float32 is for the CPU

    @classmethod
    def get_min_capability(cls) -> int:
        return 89

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return Fp8Experts(layer.moe_config, self.weight_block_size)
        if isinstance(layer, LinearBase):
            return Fp8Linear(self.weight_block_size) if QUANTIZED_MODULE.search(prefix) else UnquantizedLinearMethod()
        return None


def _add_weight(layer: nn.Module, name: str, shape: tuple[int, ...], block: list[int] | None) -> None:
    """Register an FP8 matrix, or a stack of them, with its scales."""
    *stack, rows, columns = shape
    scales = (*stack, rows // block[0], columns // block[1]) if block else (*stack, rows, 1)
    for leaf, tensor in (
        (name, torch.empty(shape, dtype=FP8)),
        (name + SCALES, torch.empty(scales, dtype=torch.float32)),
    ):
        layer.register_parameter(leaf, nn.Parameter(tensor, requires_grad=False))


def choose_product(shape: tuple[int, int], dtype: torch.dtype, in_blocks: bool) -> Product:
    """Return CUTLASS's product, or Triton's for blocks on Ada. Each first rounds its input to FP8."""
    if in_blocks:
        has_cutlass, _ = CutlassFp8BlockScaledMMKernel.is_supported()
        config = FP8ScaledMMLinearLayerConfig(
            weight_quant_key=kFp8Static128BlockSym,
            activation_quant_key=kFp8Dynamic128Sym,
            weight_shape=shape,
            input_dtype=dtype,
            out_dtype=dtype,
        )
        return (CutlassFp8BlockScaledMMKernel if has_cutlass else TritonFp8BlockScaledMMKernel)(config).apply_weights
    return _RowProduct().apply_weights


class _RowProduct:
    """vLLM's kernel class for scales by row wants the layer's parameter transposed, so this calls its operators."""

    def __init__(self) -> None:
        self._quantize = QuantFP8(static=False, group_shape=GroupShape.PER_TOKEN)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        rows, scales = self._quantize(x.view(-1, x.shape[-1]))
        output = ops.cutlass_scaled_mm(rows, layer.weight.t(), scales, layer.weight_scale_inv, x.dtype, bias)
        return output.view(*x.shape[:-1], output.shape[-1])


class Fp8Linear(LinearMethodBase):
    def __init__(self, block: list[int] | None) -> None:
        self._block = block

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **__: Any
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        _add_weight(layer, "weight", shape, self._block)
        self._product = choose_product(shape, layer.params_dtype, self._block is not None)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._product(layer, x, bias)


class Fp8Experts(Fp8MoEMethod):
    """Experts on vLLM's Triton kernel. Relies on the parent's `_init_moe_kernel` and `apply` needing no more."""

    fp8_backend, experts_cls = Fp8MoeBackend.TRITON, TritonExperts

    def __init__(self, moe: Any, block: list[int] | None) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        self._block = block

    def create_weights(
        self, layer: nn.Module, num_experts: int, hidden_size: int, intermediate_size_per_partition: int, **_: Any
    ) -> None:
        _add_weight(layer, "w13_weight", (num_experts, 2 * intermediate_size_per_partition, hidden_size), self._block)
        _add_weight(layer, "w2_weight", (num_experts, hidden_size, intermediate_size_per_partition), self._block)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._init_moe_kernel(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return make_fp8_moe_quant_config(
            self.fp8_backend,
            layer.w13_weight_scale_inv,
            layer.w2_weight_scale_inv,
            a1_scale=None,
            a2_scale=None,
            block_shape=self._block,
            per_act_token_quant=self._block is None,
            per_out_ch_quant=self._block is None,
        )


@contextmanager
def checking_unchanged(shared: Weights | None) -> Iterator[None]:
    """Raise if the block changes a shared FP8 weight or its scales. Their addresses would not show that."""
    tensors = shared.tensors if shared else {}
    watched = {name: tensor for name, tensor in tensors.items() if tensor.dtype == FP8 or name.endswith(SCALES)}
    before = {name: _checksum(tensor) for name, tensor in watched.items()}
    yield
    if changed := [name for name, tensor in watched.items() if not torch.equal(_checksum(tensor), before[name])]:
        raise RuntimeError(
            f"vLLM changed {changed[0]} as it started ({len(changed)} tensors in all). Shared weights must stay as "
            "the trainer loaded them."
        )


def _checksum(matrix: Tensor) -> Tensor:
    """Return two sums of a matrix's bits, weighted by row and by column. They are computed where the matrix is."""
    is_aligned = matrix.shape[1] * matrix.element_size() % torch.int64.itemsize == 0
    words = matrix.detach().view(torch.int64 if is_aligned else torch.uint8)  # other types are copied to be summed
    sums = words.sum(0), words.sum(1)
    return torch.stack([(each * torch.arange(1, 2 * len(each), 2, device=each.device)).sum() for each in sums])
