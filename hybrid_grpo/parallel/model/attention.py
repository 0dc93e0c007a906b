"""Attention over a rank's part of a packed sequence, in a few kernel launches and in memory linear in its length."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from torch import Tensor

from hybrid_grpo.parallel.context_parallel import AttentionPlan
from hybrid_grpo.parallel.model.flash import HEAD_MULTIPLE, Result, choose_kernel
from hybrid_grpo_kernels.merge import merge_attention

type Group = dist.ProcessGroup | None


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, pattern: AttentionPlan, group: Group = None, scale: float | None = None
) -> Tensor:
    """Return the attention output for this rank's tokens, [tokens, heads, d].

    `query` is [tokens, heads, d], and `key` and `value` are [tokens, kv_heads, d]. `group` is the CP group, whose ranks
    must call this together. The softmax's `scale` is 1 / sqrt(d) by default.
    """
    width, group = query.shape[2], group if group is not None and group.size() > 1 else None
    scale = scale or width**-0.5
    if not (padding := -width % HEAD_MULTIPLE):
        return _Attention.apply(query, key, value, pattern, group, scale)
    padded = (F.pad(x, (0, padding)) for x in (query, key, value))
    return _Attention.apply(*padded, pattern, group, scale)[..., :width].contiguous()


class _Attention(torch.autograd.Function):
    """Merges the launches' outputs by their log-sum-exps, in float32, and rounds the result once.

    Only the rank's own keys and values are saved for the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, pattern: AttentionPlan, group: Group, scale: float
    ) -> Tensor:
        kernel, all_kv = choose_kernel(q), _gather_keys_values(k, v, group)
        output, lse = kernel.forward(q, k, v, pattern.causal, scale)
        output, lse = (output.float() if len(pattern.prefix) > 1 else output).contiguous(), lse.contiguous()
        for launch in pattern.prefix:
            keys, values = (x.index_select(0, launch.keys) for x in all_kv)
            more = kernel.forward(q.index_select(0, launch.queries), keys, values, launch.blocks, scale)
            merge_attention(output, lse, launch.queries, *more)
            del more  # before the next launch allocates its own
        output = output.to(q.dtype)
        ctx.save_for_backward(q, k, v, output, lse)
        ctx.pattern, ctx.group, ctx.scale = pattern, group, scale
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, output, lse), upstream = ctx.saved_tensors, upstream.contiguous()
        kernel, all_kv = choose_kernel(q), _gather_keys_values(k, v, ctx.group)
        q_grad, k_grad, v_grad = kernel.backward(upstream, q, k, v, Result(output, lse), ctx.pattern.causal, ctx.scale)
        # On one rank with no window, a gradient has at most two parts, so adding them in their dtype rounds once.
        totals, sums = (q_grad, k_grad, v_grad), None
        if ctx.group is not None or ctx.pattern.repeats_keys:
            q_grad, sums = q_grad.float(), k.new_zeros(len(all_kv[0]), 2, *k.shape[1:], dtype=torch.float32)
            totals = q_grad, sums[:, 0], sums[:, 1]
        for launch in ctx.pattern.prefix:
            part_upstream, part_q, part_output = (x.index_select(0, launch.queries) for x in (upstream, q, output))
            keys, values = (x.index_select(0, launch.keys) for x in all_kv)
            merged = Result(part_output, lse.index_select(1, launch.queries))
            parts = kernel.backward(part_upstream, part_q, keys, values, merged, launch.blocks, ctx.scale)
            for total, indices, part in zip(totals, (launch.queries, launch.keys, launch.keys), parts, strict=True):
                total.index_add_(0, indices, part.to(total.dtype))
        if sums is None:
            return *totals, None, None, None
        own = sums if ctx.group is None else reduce_scatter_to_sequence_parallel_region(sums, group=ctx.group)
        return q_grad.to(q.dtype), k_grad.add_(own[:, 0]), v_grad.add_(own[:, 1]), None, None, None


def _gather_keys_values(k: Tensor, v: Tensor, group: Group) -> tuple[Tensor, ...]:
    if group is None:
        return k, v
    return gather_from_sequence_parallel_region(torch.stack([k, v], dim=1), group=group).unbind(1)
