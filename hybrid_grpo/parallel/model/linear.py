"""A frozen tensor-parallel linear and its LoRA adapters, as one autograd function that owns the TP collectives.

The adapters need no collective of their own in the forward pass. A row-parallel linear adds its part of the update to
its part of the output, before both are summed. A column-parallel linear gathers A's narrow output along with its input.
Each TP rank therefore gets only a part of a replicated factor's gradient, and Megatron sums those parts once a step.

The backward pass computes the factors' gradients during a collective. With --tp_comm_overlap, every product with the
weight is also cut up, so that the rank's own tokens are multiplied during the all-gather or the reduce-scatter.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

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


class Stacks(NamedTuple):
    """All the factors of one linear as two matrices, and their transposes."""

    a: Tensor
    b: Tensor
    a_t: Tensor
    b_t: Tensor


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

    def stack(self) -> Stacks:
        """Return the As one above the other, and the Bs as a block-diagonal matrix.

        A projection without an adapter has rows of zeros there.
        """
        if _kept_stacks is not None and (key := id(self.a[0])) in _kept_stacks:
            return _kept_stacks[key]
        factors = iter(self.b)
        blocks = [next(factors) if adapted else self.b[0].new_empty(rows, 0) for adapted, rows in self.blocks]
        a = torch.cat(list(self.a)) if len(self.a) > 1 else self.a[0]
        b = torch.block_diag(*blocks) if len(blocks) > 1 else blocks[0]
        stacks = Stacks(a, b, a.T, b.T)
        if _kept_stacks is not None:
            _kept_stacks[key] = stacks
        return stacks


_kept_stacks: dict[int, Stacks] | None = None  # no context variable: recomputation runs on autograd's thread


@contextmanager
def keep_stacked_factors() -> Iterator[None]:
    """Stack each linear's factors once for all the micro-batches in the block, which must not change them."""
    global _kept_stacks
    _kept_stacks = {}
    try:
        yield
    finally:
        _kept_stacks = None


class FrozenLinear:
    """Replaces the `forward` of a Megatron or Transformer Engine linear whose weight doesn't train."""

    def __init__(self, linear: nn.Module, grid: ParallelState) -> None:
        self.linear, self.group, self.splits_inputs = linear, grid.groups.tp, splits_inputs(linear)
        self.sequence_parallel = grid.sequence_parallel and self.group.size() > 1
        self.overlaps = self.sequence_parallel and grid.tp_comm_overlap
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

    def gather_and_multiply(self, parts: Sequence[Tensor], is_forward: bool) -> tuple[Tensor, Sequence[Tensor]]:
        """Gather all the tokens of each part. Return the first part's product with the weight, and the parts."""
        gather = self.start_gather(parts)
        matrix, bias = self._matrix(is_forward), self.bias if is_forward else None
        if not self.overlaps:
            gathered = gather()
            return _multiply(gathered[0], matrix, bias), gathered
        product = parts[0].new_empty(len(parts[0]) * self.group.size(), matrix.shape[1])
        own, others = self._split_tokens(product)
        _multiply(parts[0], matrix, bias, out=own)
        gathered = gather()
        for rows, out in zip(self._split_tokens(gathered[0])[1], others, strict=True):
            _multiply(rows, matrix, bias, out=out)
        return product, gathered

    def multiply_and_start_sum(
        self, rows: Tensor, is_forward: bool, add_more: Callable[[Tensor], object] | None
    ) -> Pending[Tensor]:
        """Multiply `rows` by the weight, let `add_more` add to the product in place, and start to sum it over TP."""
        matrix, own_rows = self._matrix(is_forward), None
        if self.overlaps:
            part = rows.new_empty(len(rows), matrix.shape[1])
            (own_rows, other_rows), (own, others) = self._split_tokens(rows), self._split_tokens(part)
            own.zero_()  # the rank multiplies these tokens during the collective, and adds them afterwards
            for each, out in zip(other_rows, others, strict=True):
                torch.mm(each, matrix, out=out)
        else:
            part = torch.mm(rows, matrix)
        if add_more:
            add_more(part)
        total = self.start_sum(part)
        if own_rows is None:
            return total
        own_part = torch.mm(own_rows, matrix)
        return lambda: total().add_(own_part)

    def start_gather(self, parts: Sequence[Tensor]) -> Pending[Sequence[Tensor]]:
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

    def _matrix(self, is_forward: bool) -> Tensor:
        weight = frozen_weight(self.linear)
        return weight.T if is_forward else weight

    def _split_tokens(self, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return this rank's rows, and those before and after them if there are any."""
        size, rank = len(rows) // self.group.size(), self.group.rank()
        before, own, after = rows.split([rank * size, size, len(rows) - (rank + 1) * size])
        return own, [each for each in (before, after) if len(each)]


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
        rows = _as_matrix(inputs)
        if update:
            stacks, (dropped, kept) = update.stack(), update.drop(rows)
            outputs, (_rows, inner) = frozen.gather_and_multiply([rows, torch.mm(dropped, stacks.a_t)], is_forward=True)
            outputs.addmm_(inner, stacks.b_t, alpha=update.scale)
            ctx.save_for_backward(dropped, kept, inner, stacks.a, stacks.b)
        else:
            outputs = frozen.gather_and_multiply([rows], is_forward=True)[0]
        return outputs.view(-1, *inputs.shape[1:-1], outputs.shape[1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        frozen, update, upstream = ctx.frozen, ctx.update, _as_matrix(upstream)
        if not update:
            return frozen.multiply_and_start_sum(upstream, False, None)().view(ctx.shape), None, None
        dropped, kept, inner, a, b = ctx.saved_tensors
        inner_grad, is_split = torch.mm(upstream, b), frozen.sequence_parallel
        # A's gradient needs the inputs. Rather than gather them again, send each rank its own tokens' `inner_grad`.
        own_inner_grad = frozen.start_sum(inner_grad) if is_split else lambda: inner_grad

        def add_through_a(total: Tensor) -> Tensor:
            return _add_input_gradient(total, own_inner_grad(), a, kept, update.scale)

        total = None
        if ctx.needs_input_grad[0]:
            total = frozen.multiply_and_start_sum(upstream, False, None if is_split else add_through_a)
        factor_grads = _accumulate_gradients(update, upstream, inner, own_inner_grad(), dropped)
        input_grad = total and (add_through_a(total()) if is_split else total()).view(ctx.shape)
        return input_grad, None, None, *factor_grads


class _RowParallel(torch.autograd.Function):
    """The weight and A are split by inputs, and B is replicated."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, frozen: FrozenLinear, update: Update | None, *_: Tensor) -> Tensor:
        ctx.frozen, ctx.update, ctx.shape = frozen, update, inputs.shape
        rows, add_update = _as_matrix(inputs), None
        if update:
            stacks, (dropped, kept) = update.stack(), update.drop(rows)
            inner = torch.mm(dropped, stacks.a_t)
            add_update = partial(Tensor.addmm_, mat1=inner, mat2=stacks.b_t, alpha=update.scale)
            ctx.save_for_backward(dropped, kept, inner, stacks.a, stacks.b)
        outputs = frozen.multiply_and_start_sum(rows, True, add_update)()
        return outputs.view(-1, *inputs.shape[1:-1], outputs.shape[1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        frozen, update, parts = ctx.frozen, ctx.update, [_as_matrix(upstream)]
        input_grad, factor_grads = None, []
        if ctx.needs_input_grad[0]:
            input_grad, (upstream,) = frozen.gather_and_multiply(parts, is_forward=False)
        else:
            (upstream,) = frozen.start_gather(parts)()
        if update:
            dropped, kept, inner, a, b = ctx.saved_tensors
            inner_grad = torch.mm(upstream, b)
            factor_grads = _accumulate_gradients(update, upstream, inner, inner_grad, dropped)
            if input_grad is not None:
                _add_input_gradient(input_grad, inner_grad, a, kept, update.scale)
        return None if input_grad is None else input_grad.view(ctx.shape), None, None, *factor_grads


def _multiply(rows: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    return torch.mm(rows, matrix, out=out) if bias is None else torch.addmm(bias, rows, matrix, out=out)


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
