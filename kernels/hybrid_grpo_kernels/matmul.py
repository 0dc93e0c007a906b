"""Matrix products whose fp32 accumulators are never rounded to the operands' dtype.

Only CUDA has `out_dtype`. Elsewhere the operands are widened, which gives the same products.
Every call names its `out`, which also keeps autocast from narrowing it.
"""

import torch
from torch import Tensor


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in fp32."""
    out = left.new_empty((left.shape[0], right.shape[1]), dtype=torch.float32)
    if _is_narrow_on_cuda(left):
        return torch.mm(left, right, out_dtype=torch.float32, out=out)
    return torch.mm(left.float(), right.float(), out=out)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right` for an fp32 `total`, with no temporary of its size."""
    if _is_narrow_on_cuda(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        torch.addmm(total, left.float(), right.float(), out=total)


def _is_narrow_on_cuda(operand: Tensor) -> bool:
    return operand.is_cuda and operand.dtype != torch.float32
