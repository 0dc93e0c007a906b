"""FlashAttention-4 for Hopper and Blackwell, and the check at start-up that decides whether training uses it.

torch's own kernel is FlashAttention-2, which uses none of those cards' new instructions. torch runs version 4 from any
module that has it, and vLLM's wheel has one. We make the calls of `torch/nn/attention/_fa4.py` ourselves, because
activating it there would also change the samplers' attention.

cuDNN's variable-length attention is not used: torch builds and keeps a plan for each new number of tokens, and nearly
every micro-batch has a new number.
"""

import os
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hybrid_grpo.errors import UserError, first_line, notify
from hybrid_grpo.models.mixers import Attention
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.parallel.context_parallel import VarlenBlocks
from hybrid_grpo.parallel.model import flash
from hybrid_grpo.parallel.model.flash import Gradients, Kernel, Result, VariableLengthFlash

MODULE = "vllm.vllm_flash_attn.cute.interface"
CAPABILITIES = (9, 10)  # Hopper, and data-centre Blackwell
# Told that all blocks are shorter, it would compile further variants of its kernels, which the check has not run.
LEAST_MAX_LENGTH = 512
# The lengths of queries and keys, and whether they are causal: two prompts with three completions.
CHECKED_BLOCKS = [((150, 1, 300, 9, 33), (150, 1, 300, 9, 33), True), ((301, 33), (150, 9), False)]
TOLERANCE = 0.02  # relative; rounding to bfloat16 makes two kernels differ by about 0.003


class FlashAttention4(Kernel):
    """One launch for all the blocks. It compiles at its first use, and not again for other lengths.

    Relies on the private `_flash_attn_fwd` and `_flash_attn_bwd`, as torch does.
    """

    name = "FlashAttention-4"

    def __init__(self) -> None:
        os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # keeps the compiled kernels on disk
        os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(Path.home() / ".cache/flash_attention"))
        warnings.filterwarnings("ignore", "Argument aux_data")  # its compiler, about an argument that we leave empty
        self._module = import_module(MODULE)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: VarlenBlocks, scale: float) -> Result:
        output, lse, *_ = self._module._flash_attn_fwd(q, k, v, return_lse=True, **self._options(blocks, scale))
        return Result(output, lse)

    def backward(
        self, upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Result, blocks: VarlenBlocks, scale: float
    ) -> Gradients:
        tensors = q, k, v, merged.output, upstream, merged.lse.contiguous()
        return self._module._flash_attn_bwd(*tensors, **self._options(blocks, scale))

    def _options(self, blocks: VarlenBlocks, scale: float) -> dict[str, Any]:
        return {
            "cu_seqlens_q": blocks.cu_seqlens_q,
            "cu_seqlens_k": blocks.cu_seqlens_k,
            "max_seqlen_q": max(LEAST_MAX_LENGTH, *blocks.query_lengths),
            "max_seqlen_k": max(LEAST_MAX_LENGTH, *blocks.key_lengths),
            "softmax_scale": scale,
            "causal": blocks.is_causal,
        }


def select_attention(version: int | None, spec: ModelSpec, tp: int, dtype: torch.dtype, device: torch.device) -> None:
    """Choose the kernel for each shape of the model's attention, and tell the user which a GPU uses.

    `version` is --flash_attention_version. If it is 4 and that can't run, raise a UserError.
    """
    flash.CHECKED_KERNELS.clear()
    for block in (block for block in spec.blocks if isinstance(block, Attention)):
        width = block.head_dim + -block.head_dim % flash.HEAD_MULTIPLE
        like = torch.empty(0, block.heads // tp, width, dtype=dtype, device=device)
        if like.shape[1:] in flash.CHECKED_KERNELS:
            continue
        kernel, remark = flash.choose_kernel(like), ""
        if version != 2 and _is_supported(kernel, device):
            try:
                kernel = _checked_kernel(like, max(block.kv_heads // tp, 1))
                remark = " --flash_attention_version 2 turns it off."
            except Exception as error:  # its import, its compiler and its assertions each raise their own kinds
                problem = f"FlashAttention-4 failed its check ({first_line(error)})."
                if version == 4:
                    raise UserError(f"{problem} Pass --flash_attention_version 2.") from error
                remark = f" {problem} --flash_attention_version 2 skips the check."
        elif version == 4:
            raise UserError(
                "--flash_attention_version 4 needs a GPU of compute capability 9 or 10 (H100, H200, B200), a 16-bit "
                f"--torch_dtype, and heads of at most {flash.FLASH_WIDEST_HEAD} values. Remove the flag."
            )
        flash.CHECKED_KERNELS[like.shape[1:]] = kernel
        if device.type == "cuda":
            notify(f"The trainer's attention is {kernel.name}.{remark}")


def _is_supported(default: Kernel, device: torch.device) -> bool:
    return isinstance(default, VariableLengthFlash) and torch.cuda.get_device_capability(device)[0] in CAPABILITIES


def _checked_kernel(like: Tensor, kv_heads: int) -> Kernel:
    """Return FlashAttention-4, after comparing its results with FlashAttention-2's. Raise if they differ."""
    kernel, generator = FlashAttention4(), torch.Generator().manual_seed(0)
    _, heads, width = like.shape
    for query_lengths, key_lengths, is_causal in CHECKED_BLOCKS:
        blocks, scale = VarlenBlocks.of(query_lengths, key_lengths, is_causal, like.device), width**-0.5
        shapes = (sum(query_lengths), 2 * heads, width), (sum(key_lengths), 2 * kv_heads, width)
        (q, upstream), (k, v) = (  # strided, as the values are in the model
            torch.randn(shape, generator=generator, device="cpu").to(like).chunk(2, dim=1) for shape in shapes
        )
        upstream, results = upstream.contiguous(), []
        for each in (kernel, VariableLengthFlash()):
            result = each.forward(q, k, v, blocks, scale)
            results.append([*result, *each.backward(upstream, q, k, v, result, blocks, scale)])
        for name, found, expected in zip(("output", "log-sum-exp", "dq", "dk", "dv"), *results, strict=True):
            error = float((found.float() - expected).norm() / expected.float().norm())
            if not error < TOLERANCE:
                raise ArithmeticError(f"its {name} differs from FlashAttention-2's by {error:.1%}")
    return kernel
