"""The embedding's gradient, added to the rows that were looked up. Autograd would fill a whole table with it first."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import VocabParallelEmbedding
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def accumulate_by_row(model: nn.Module) -> None:
    """For a model that DDP has wrapped. Megatron still masks the ids and sums the shards around the look-up."""
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding) and module.weight.requires_grad:
            module.forward = _OwnLookUp.around(module.forward)


class _OwnLookUp(TorchFunctionMode):
    @classmethod
    def around(cls, forward: Any) -> Any:
        def wrapped(ids: Tensor) -> Tensor:
            with cls():
                return forward(ids)

        return wrapped

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _LookUp.apply(*args[:2]) if function is F.embedding else function(*args, **kwargs or {})


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.weight = weight
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        weight = ctx.weight
        # Unlike index_add_, this sums in a fixed order on a GPU.
        weight.main_grad.index_put_(ctx.saved_tensors, grad.float(), accumulate=True)
        weight.grad_added_to_main_grad = True  # DDP's hook still needs a gradient, so it gets a zero with no storage
        return None, torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
