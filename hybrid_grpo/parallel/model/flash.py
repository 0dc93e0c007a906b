"""torch's fused attention kernels, over blocks. None builds a score matrix or a mask, and none is compiled.

These are private operators, because the public functions take no log-sum-exp for their backward pass. torch's own ring
attention and `varlen_attn` call them in the same way. Tensors are [tokens, heads, d], and a log-sum-exp is
[heads, tokens] in float32.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid_grpo.parallel.context_parallel import VarlenBlocks

aten = torch.ops.aten
HEAD_MULTIPLE = 8  # of the head sizes that a GPU's kernels take
FLASH_WIDEST_HEAD = 256
EFFICIENT_QUERY_MULTIPLE = 32  # that kernel pads its log-sum-exp to it

type Gradients = tuple[Tensor, Tensor, Tensor]  # of the queries, keys and values


class Result(NamedTuple):
    output: Tensor
    lse: Tensor


class Kernel(ABC):
    """An attention kernel that also returns its log-sum-exp."""

    name: str

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: VarlenBlocks, scale: float) -> Result: ...

    @abstractmethod
    def backward(
        self, upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Result, blocks: VarlenBlocks, scale: float
    ) -> Gradients:
        """Return these blocks' share of the gradients. `merged` is the result over all keys that the queries see."""


class VariableLengthFlash(Kernel):
    """Flash attention on a GPU, with one launch for all the blocks."""

    name = "FlashAttention-2"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: VarlenBlocks, scale: float) -> Result:
        output, lse, *_ = aten._flash_attention_forward(q, k, v, *self._options(blocks), False, scale=scale)
        return Result(output, lse)

    def backward(
        self, upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Result, blocks: VarlenBlocks, scale: float
    ) -> Gradients:
        for_dropout = q.new_zeros(2, dtype=torch.uint64), q.new_empty(0)
        tensors = upstream, q, k, v, merged.output, merged.lse.contiguous()
        return aten._flash_attention_backward(*tensors, *self._options(blocks), *for_dropout, scale=scale)

    def _options(self, blocks: VarlenBlocks) -> tuple[Tensor, Tensor, int, int, float, bool]:
        # Told that no block has two queries, the kernel would take its path for decoding, which regroups the heads.
        longest = max(2, *blocks.query_lengths), max(blocks.key_lengths)
        return blocks.cu_seqlens_q, blocks.cu_seqlens_k, *longest, 0.0, blocks.is_causal


class _BlockByBlock(Kernel):
    """Launches once per block, for kernels that take [1, heads, tokens, d]."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: VarlenBlocks, scale: float) -> Result:
        pieces = (
            _split_blocks(q, blocks.query_lengths),
            _split_blocks(k, blocks.key_lengths),
            _split_blocks(v, blocks.key_lengths),
        )
        outputs, lses = zip(
            *(self._forward(*one, blocks.is_causal, scale) for one in zip(*pieces, strict=True)), strict=True
        )
        return Result(_concat_blocks(outputs), torch.cat(lses, dim=2)[0])

    def backward(
        self, upstream: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Result, blocks: VarlenBlocks, scale: float
    ) -> Gradients:
        queries, keys = blocks.query_lengths, blocks.key_lengths
        pieces = (*map(_split_blocks, (upstream, q, k, v, merged.output), (queries, queries, keys, keys, queries)),)
        lses = merged.lse[None].split(list(queries), dim=2)
        found = [self._backward(one, lse, blocks.is_causal, scale) for *one, lse in zip(*pieces, lses, strict=True)]
        q_grad, k_grad, v_grad = map(_concat_blocks, zip(*found, strict=True))
        return q_grad, k_grad, v_grad

    @abstractmethod
    def _forward(self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _backward(self, tensors: Sequence[Tensor], lse: Tensor, is_causal: bool, scale: float) -> Gradients:
        """`tensors` are the upstream gradient, the queries, keys and values, and the output."""


class CpuFlash(_BlockByBlock):
    name = "torch's flash attention for CPUs"

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal, scale=scale)

    def _backward(self, tensors: Sequence[Tensor], lse: Tensor, is_causal: bool, scale: float) -> Gradients:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, lse, 0.0, is_causal, scale=scale)


class MemoryEfficient(_BlockByBlock):
    """A GPU's only fused kernel for float32. It has no grouped queries."""

    name = "torch's memory-efficient attention"

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        output, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, is_causal, scale=scale)
        return output, lse[..., : q.shape[2]]

    def _backward(self, tensors: Sequence[Tensor], lse: Tensor, is_causal: bool, scale: float) -> Gradients:
        upstream, q, k, v, output = tensors
        group = q.shape[1] // k.shape[1]
        k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
        lse = F.pad(lse, (0, -q.shape[2] % EFFICIENT_QUERY_MULTIPLE), value=torch.inf).contiguous()
        unused = q.new_zeros((), dtype=torch.int64)  # dropout's seed and offset
        q_grad, *repeated, _ = aten._scaled_dot_product_efficient_attention_backward(
            upstream, q, k, v, None, output, lse, unused, unused, 0.0, [True, True, True, False], is_causal, scale=scale
        )
        k_grad, v_grad = (x.unflatten(1, (-1, group)).sum(2) for x in repeated)
        return q_grad, k_grad, v_grad


CHECKED_KERNELS: dict[torch.Size, Kernel] = {}  # by a rank's query heads and their size; `flash4.py` fills it


def choose_kernel(q: Tensor) -> Kernel:
    """Return the fastest kernel for the queries' device, dtype and head size."""
    if q.device.type == "cpu":
        return CpuFlash()
    if q.dtype == torch.float32 or q.shape[2] > FLASH_WIDEST_HEAD:
        return MemoryEfficient()
    return CHECKED_KERNELS.get(q.shape[1:]) or VariableLengthFlash()


def _split_blocks(tensor: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
    return tensor[None].transpose(1, 2).split(list(lengths), dim=2)


def _concat_blocks(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat([piece[0].transpose(0, 1) for piece in pieces])
