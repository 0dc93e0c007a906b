"""A frozen tensor-parallel linear and its LoRA adapters, as one autograd function that owns the TP collectives.

The adapters need no collective of their own in the forward pass. A row-parallel linear adds its part of the update to
its part of the output, before both are summed. A column-parallel linear gathers A's narrow output along with its input.
Each TP rank therefore gets only a part of a replicated factor's gradient, and Megatron sums those parts once a step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.model.fp8 import widened
from hybrid_grpo.parallel.model.layers import is_linear, splits_inputs, weight_input
from hybrid_grpo_kernels.backend import add_matmul

type Pending[T] = Callable[[], T]  # waits for a collective, and returns its result


def frozen_weight(linear: Any) -> Tensor:
    """Return the matrix that a frozen linear multiplies by, [outputs, inputs]. Each pass asks, and none saves it."""
    return widened(linear.weight, linear.config.params_dtype)


@dataclass(frozen=True)
class Update:
    """What the adapters add to one call of a linear, which may stack several projections, such as q, k and v."""

    a: Sequence[Any]  # [rank, inputs], for each adapted projection
    b: Sequence[Any]  # [the projection's outputs, rank]
    blocks: Sequence[tuple[bool, int]]  # for every projection: whether it is adapted, and its outputs
    scale: float
    draw_mask: Callable[[Tensor], Tensor] | None = None  # returns which of the inputs dropout keeps

    def drop(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return A's input, and dropout's mask if there is one."""
        if self.draw_mask is None:
            return rows, None
        kept = self.draw_mask(rows)
        return rows * kept, kept

    def stack_a(self) -> Tensor:
        return torch.cat(list(self.a)) if len(self.a) > 1 else self.a[0]

    def stack_b(self) -> Tensor:
        """Return the Bs as one block-diagonal matrix, with rows of zeros for the projections without an adapter."""
        factors = iter(self.b)
        blocks = [next(factors) if adapted else self.b[0].new_empty(rows, 0) for adapted, rows in self.blocks]
        return torch.block_diag(*blocks) if len(blocks) > 1 else blocks[0]


class FrozenLinear:
    """Replaces the `forward` of a Megatron or Transformer Engine linear whose weight doesn't train."""

    def __init__(self, linear: nn.Module, grid: ParallelState) -> None:
        self.linear, self.group, self.splits_inputs = linear, grid.groups.tp, splits_inputs(linear)
        self.sequence_parallel = grid.sequence_parallel and self.group.size() > 1
        self.make_update: Callable[[], Update] | None = None  # set while adapters are on

    def __call__(self, inputs: Tensor) -> tuple[Tensor, None]:
        inputs = weight_input(self.linear, inputs)
        update = self.make_update() if self.make_update else None
        factors = (*update.a, *update.b) if update else ()
        function = _RowParallel if self.splits_inputs else _ColumnParallel
        return function.apply(inputs, self, update, *factors), None

    @property
    def bias(self) -> Tensor | None:
        """Only column-parallel linears have one. Transformer Engine has an empty tensor in place of None."""
        bias: Any = self.linear.bias
        return bias if bias is not None and bias.numel() else None

    def start_gather(self, *parts: Tensor) -> Pending[Sequence[Tensor]]:
        """Start to gather all the tokens of each part, in one collective. Only sequence parallelism needs it."""
        if not self.sequence_parallel:
            return lambda: parts
        gathered = [part.new_empty(len(part) * self.group.size(), part.shape[1]) for part in parts]
        with dist._coalescing_manager(self.group, async_ops=True) as work:  # private; Megatron's DDP uses it too
            for result, part in zip(gathered, parts, strict=True):
                dist.all_gather_into_tensor(result, part, group=self.group)
        return _after(work, gathered)

    def start_sum(self, part: Tensor) -> Pending[Tensor]:
        """Start to sum `part` over the TP ranks. With sequence parallelism, a rank gets only its own tokens' sums."""
        if self.group.size() == 1:
            return lambda: part
        if not self.sequence_parallel:
            return _after(dist.all_reduce(part, group=self.group, async_op=True), part)
        own = part.new_empty(len(part) // self.group.size(), part.shape[1])
        return _after(dist.reduce_scatter_tensor(own, part, group=self.group, async_op=True), own)


def freeze_linears(model: nn.Module, grid: ParallelState) -> list[FrozenLinear]:
    """Freeze every linear under `model`, and return their `FrozenLinear`s. Those that exist already are kept."""
    found = []
    for linear in filter(is_linear, model.modules()):
        if not isinstance(frozen := linear.forward, FrozenLinear):
            linear.forward = frozen = FrozenLinear(linear.requires_grad_(False), grid)
        found.append(frozen)
    return found


class _ColumnParallel(torch.autograd.Function):
    """The weight and B are split by outputs, and A is replicated."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, frozen: FrozenLinear, update: Update | None, *_: Tensor) -> Tensor:
        ctx.frozen, ctx.update, ctx.shape = frozen, update, inputs.shape
        parts = [_as_matrix(inputs)]
        if update:
            a, (dropped, kept) = update.stack_a(), update.drop(parts[0])
            parts.append(torch.mm(dropped, a.T))
        gather = frozen.start_gather(*parts)
        weight, b = frozen_weight(frozen.linear), update and update.stack_b()
        rows, *inner = gather()
        outputs = torch.mm(rows, weight.T) if (bias := frozen.bias) is None else torch.addmm(bias, rows, weight.T)
        if update and b is not None:
            outputs.addmm_(inner[0], b.T, alpha=update.scale)
            ctx.save_for_backward(dropped, kept, inner[0], a, b)
        return outputs.view(-1, *inputs.shape[1:-1], outputs.shape[1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        frozen, update, upstream = ctx.frozen, ctx.update, _as_matrix(upstream)
        if not update:
            return frozen.start_sum(torch.mm(upstream, frozen_weight(frozen.linear)))().view(ctx.shape), None, None
        dropped, kept, inner, a, b = ctx.saved_tensors
        inner_grad, is_split = torch.mm(upstream, b), frozen.sequence_parallel
        # A's gradient needs the inputs. Rather than gather them again, send each rank its own tokens' `inner_grad`.
        own_inner_grad = frozen.start_sum(inner_grad) if is_split else lambda: inner_grad
        total = None
        if ctx.needs_input_grad[0]:
            part = torch.mm(upstream, frozen_weight(frozen.linear))
            total = frozen.start_sum(part if is_split else _add_input_gradient(part, inner_grad, a, kept, update.scale))
        factor_grads = _accumulate_gradients(update, upstream, inner, own_inner_grad(), dropped)
        if total is None:
            return None, None, None, *factor_grads
        input_grad = _add_input_gradient(total(), own_inner_grad(), a, kept, update.scale) if is_split else total()
        return input_grad.view(ctx.shape), None, None, *factor_grads


class _RowParallel(torch.autograd.Function):
    """The weight and A are split by inputs, and B is replicated."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, frozen: FrozenLinear, update: Update | None, *_: Tensor) -> Tensor:
        ctx.frozen, ctx.update, ctx.shape = frozen, update, inputs.shape
        rows = _as_matrix(inputs)
        part = torch.mm(rows, frozen_weight(frozen.linear).T)
        if update:
            a, b, (dropped, kept) = update.stack_a(), update.stack_b(), update.drop(rows)
            inner = torch.mm(dropped, a.T)
            part.addmm_(inner, b.T, alpha=update.scale)
            ctx.save_for_backward(dropped, kept, inner, a, b)
        return frozen.start_sum(part)().view(-1, *inputs.shape[1:-1], part.shape[1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        frozen, update = ctx.frozen, ctx.update
        gather = frozen.start_gather(_as_matrix(upstream))
        weight = frozen_weight(frozen.linear) if ctx.needs_input_grad[0] else None
        (upstream,) = gather()
        input_grad, factor_grads = None if weight is None else torch.mm(upstream, weight), []
        if update:
            dropped, kept, inner, a, b = ctx.saved_tensors
            inner_grad = torch.mm(upstream, b)
            factor_grads = _accumulate_gradients(update, upstream, inner, inner_grad, dropped)
            if input_grad is not None:
                _add_input_gradient(input_grad, inner_grad, a, kept, update.scale)
        return None if input_grad is None else input_grad.view(ctx.shape), None, None, *factor_grads


def _accumulate_gradients(
    update: Update, upstream: Tensor, inner: Tensor, inner_grad: Tensor, dropped: Tensor
) -> list[Tensor]:
    """Add the factors' gradients straight into DDP's float32 buffer, and return zeros for autograd."""
    rank, sizes = len(update.a[0]), [rows for _, rows in update.blocks]
    for factor, part in zip(update.a, _split(inner_grad.T, [rank] * len(update.a), 0), strict=True):
        add_matmul(factor.main_grad, part, dropped, update.scale)
    above = (part for part, (adapted, _) in zip(_split(upstream.T, sizes, 0), update.blocks, strict=True) if adapted)
    for factor, part, below in zip(update.b, above, _split(inner, [rank] * len(update.b), 1), strict=True):
        add_matmul(factor.main_grad, part, below, update.scale)
    factors = *update.a, *update.b
    for factor in factors:
        factor.grad_added_to_main_grad = True  # DDP's hook still needs a gradient, so it gets a zero with no storage
    return [torch._efficientzerotensor(factor.shape, dtype=factor.dtype, device=factor.device) for factor in factors]


def _add_input_gradient(total: Tensor, inner_grad: Tensor, a: Tensor, kept: Tensor | None, scale: float) -> Tensor:
    """Add to `total` the gradient that reaches the inputs through A, in place."""
    if kept is None:
        return total.addmm_(inner_grad, a, alpha=scale)
    return total.addcmul_(torch.mm(inner_grad, a), kept, value=scale)


def _split(matrix: Tensor, sizes: list[int], dim: int) -> Sequence[Tensor]:
    return matrix.split(sizes, dim) if len(sizes) > 1 else [matrix]


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1])


def _after[T](work: Any, result: T) -> Pending[T]:
    def wait() -> T:
        work.wait()  # on a GPU only the stream waits, and the host goes on
        return result

    return wait
