"""Attention over a packed row, in memory linear in its length."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import CausalBias, CausalVariant

from hybrid_grpo.parallel.packing import Segment

# Without the math backend, an input that these can't take is an error and not a quadratic allocation.
FUSED_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class _Causal(CausalBias):
    """Causal masking with the queries at the end of the keys. On a GPU the kernels apply it without a mask tensor."""

    def __new__(cls, *sizes: Any) -> "_Causal":
        # Tensor's constructor would take CausalBias's arguments for a shape, and allocate queries x keys on the host.
        # It also fails under a dispatch mode, such as a FLOP counter.
        return Tensor._make_subclass(cls, torch.empty(0))


def packed_attention(query: Tensor, key: Tensor, value: Tensor, segments: Sequence[Segment]) -> Tensor:
    """[row, heads, d], [row, kv_heads, d], [row, kv_heads, d] -> [row, heads, d]"""
    if query.dtype == torch.float32:  # a GPU's only fused float32 kernel has no grouped queries
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    lengths = [segment.length for segment in segments]
    queries, keys, values = (x.split(lengths) for x in (query, key, value))
    outputs = []
    with sdpa_kernel(FUSED_BACKENDS):
        for segment, q, k, v in zip(segments, queries, keys, values, strict=True):
            if segment.parent is not None:
                k, v = torch.cat([keys[segment.parent], k]), torch.cat([values[segment.parent], v])
            mask = _Causal(CausalVariant.LOWER_RIGHT, len(q), len(k))
            q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))  # [1, heads, tokens, d]
            output = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1])
            outputs.append(output.transpose(1, 2).squeeze(0))
    return torch.cat(outputs)
