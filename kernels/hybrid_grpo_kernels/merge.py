"""Merges attention's results over two sets of keys by their log-sum-exps, in one kernel. It has no backward pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybrid_grpo_kernels.backend import launch, resolve_backend

BLOCK = 2048  # values


def merge_attention(
    output: Tensor, lse: Tensor, queries: Tensor, more: Tensor, more_lse: Tensor, backend: str = "auto"
) -> None:
    """Merge the result of `queries` over further keys into `output` and `lse`, in place and in float32.

    Outputs are [tokens, heads, d], and log-sum-exps are [heads, tokens] in float32. `output` and `lse` are contiguous,
    and `queries` has indices into their tokens, none twice.
    """
    if resolve_backend(backend, output.device) == "torch":
        so_far = lse.index_select(1, queries)
        joined = torch.logaddexp(so_far, more_lse)
        weight, more_weight = ((part - joined).exp().T[..., None] for part in (so_far, more_lse))
        merged = output.index_select(0, queries).float().mul_(weight).addcmul_(more, more_weight)
        output.index_copy_(0, queries, merged.to(output.dtype))
        lse.index_copy_(1, queries, joined)
        return
    (count, heads, width), padded = more.shape, triton.next_power_of_2(more.shape[2])
    rows = max(BLOCK // padded, 1)
    tensors = output, lse, queries, more.contiguous(), more_lse.contiguous()
    grid = (triton.cdiv(count * heads, rows),)
    launch(merge_kernel, grid, *tensors, len(output), count, HEADS=heads, WIDTH=width, PADDED=padded, ROWS=rows)


@triton.jit(do_not_specialize=["tokens", "count"])
def merge_kernel(
    output: tl.tensor,
    lse: tl.tensor,
    queries: tl.tensor,
    more: tl.tensor,
    more_lse: tl.tensor,
    tokens: int,
    count: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Merge `ROWS` rows of `more`. A row is one head of one query."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    place, head = row // HEADS, row % HEADS
    is_row = place < count
    token = tl.load(queries + place, mask=is_row, other=0)
    first = tl.load(lse + head * tokens + token, mask=is_row, other=0.0)
    second = tl.load(more_lse + head * count + place, mask=is_row, other=0.0)
    top = tl.maximum(first, second)
    weight, more_weight = tl.exp(first - top), tl.exp(second - top)
    total = weight + more_weight
    columns = tl.arange(0, PADDED)[None, :]
    inside = is_row[:, None] & (columns < WIDTH)
    target = output + (token * HEADS + head)[:, None] * WIDTH + columns
    own = tl.load(target, mask=inside, other=0.0).to(tl.float32)
    other = tl.load(more + row.to(tl.int64)[:, None] * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(target, own * (weight / total)[:, None] + other * (more_weight / total)[:, None], mask=inside)
    tl.debug_barrier()  # several warps may read one log-sum-exp, and all must have done so before it changes
    tl.store(lse + head * tokens + token, top + tl.log(total), mask=is_row)
