"""Describes a frozen base in FP8: which weights are quantised, their scales, and the TP sizes that these allow."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from hybrid_grpo.models.blocks import Block, Split, TensorSpec

FP8 = torch.float8_e4m3fn
BLOCK = 128  # the rows and the columns that share a scale in a published checkpoint
SCALES = "_scale_inv"  # follows a weight's name in that of its scales. The weight's values are multiplied by them
QUANTIZED_MODULE = re.compile(r"(_proj|in_proj_qkv|in_proj_z|in_proj_qkvz)$")  # in checkpoints and in vLLM
REQUIRED = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}  # in config.json's quantization_config
OPTIONAL = {"fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "float"}
FIX = "Give --model the unquantised model. With LoRA, --quant_method fp8 then stores it in 8 bits."


@dataclass(frozen=True)
class Fp8(Block):
    """The layers' projections are stored in FP8, with float32 scales.

    A published checkpoint has a scale for each block. --quant_method fp8 computes one for each row as a model loads.
    """

    in_blocks: bool = False
    # With blocks, each width that TP splits, and the most parts that it is split into, if there is such a limit.
    split_widths: frozenset[tuple[int, int | None]] = frozenset()
    experts: int = 0  # with blocks, how many experts there are. No rank holds a part of one

    @classmethod
    def with_blocks(cls, tensors: Iterable[TensorSpec]) -> "Fp8":
        """Describe a published checkpoint, whose unquantised form has these tensors."""
        weights = list(filter(is_quantized, tensors))
        widths = {
            (width, weight.kv_heads if weight.split == Split.KV_HEADS else None)
            for weight in weights
            if weight.expert is None
            for width in weight.sections or [weight.shape[weight.split == Split.COLUMNS]]
        }
        return cls(True, frozenset(widths), len({weight.expert for weight in weights} - {None}))

    def quantize(self, tensors: Iterable[TensorSpec]) -> Iterator[TensorSpec]:
        """Yield the tensors, with each projection in FP8 and followed by its scales."""
        for tensor in tensors:
            yield from (replace(tensor, dtype=FP8), self._scales(tensor)) if is_quantized(tensor) else (tensor,)

    def allows_tp(self, size: int) -> bool:
        return all(width % (BLOCK * min(size, most or size)) == 0 for width, most in self.split_widths)

    def allows_vllm_tp(self, size: int) -> bool:
        return self.allows_tp(size) and self.experts % size == 0

    def describe_sizes(self) -> str:
        if not self.in_blocks:
            return ""
        return f"FP8 blocks of {BLOCK} x {BLOCK}, which the unquantised model with --quant_method fp8 doesn't have"

    def _scales(self, weight: TensorSpec) -> TensorSpec:
        (rows, columns), split, sections = weight.shape, weight.split, weight.sections
        if self.in_blocks:
            shape, sections = (rows // BLOCK, columns // BLOCK), tuple(size // BLOCK for size in sections)
        else:  # ranks that divide a row all hold its scale
            shape, split = (rows, 1), Split.NONE if split == Split.COLUMNS else split
        names: dict[str, Any] = {key: getattr(weight, key) + SCALES for key in ("name", "fused_name", "megatron_name")}
        return replace(
            weight, **names, shape=shape, split=split, sections=sections, dtype=torch.float32, allows_lora=False
        )


def is_quantized(tensor: TensorSpec) -> bool:
    """Return whether an FP8 model stores this tensor in FP8."""
    return bool(QUANTIZED_MODULE.search(tensor.name.removesuffix(".weight")))


def find_format_problem(config: Mapping[str, Any], tensors: Iterable[TensorSpec]) -> str | None:
    """Return why a `quantization_config` is not supported, as a sentence whose subject is config.json, or None."""
    for key, wanted in (REQUIRED | OPTIONAL).items():
        if (found := config.get(key) or OPTIONAL.get(key)) != wanted:
            return (
                f"describes quantised weights with {key} = {found!r}. Only FP8 in blocks of {BLOCK} x {BLOCK} can be "
                f"loaded, as in Qwen's -FP8 models. {FIX}"
            )
    listed = [*(config.get("modules_to_not_convert") or ()), *(config.get("ignored_layers") or ())]
    kept = {name.replace("language_model.", "") for name in listed}
    for weight in filter(is_quantized, tensors):
        module = weight.name.removesuffix(".weight")
        if {module, module.rpartition(".")[2]} & kept:
            return f"leaves {module} unquantised, and all projections of an FP8 model must be in FP8. {FIX}"
        if any(width % BLOCK for width in (*weight.shape, *weight.sections)):
            return f"describes FP8 blocks of {BLOCK} x {BLOCK}, which don't divide {module}. {FIX}"
    return None
