"""Accumulates gradients in float32 buffers, and sums them over the ranks that hold copies of a weight."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.tensor_parallel import VocabParallelEmbedding
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hybrid_grpo.distributed.memory import leave_room_for_nccl
from hybrid_grpo.distributed.world import COLLECTIVE_TIMEOUT
from hybrid_grpo.models.blocks import Split
from hybrid_grpo.models.spec import TensorTable
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.model.layers import fuse_gradient_accumulation
from hybrid_grpo.resharding.layout import Weights


def accumulate_by_row(model: nn.Module) -> None:
    """Make the embedding add each token's gradient straight into its row of DDP's float32 buffer.

    Call it after DDP has wrapped the model. Megatron still masks the ids and sums the TP shards around the look-up.
    """
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding) and module.weight.requires_grad:
            module.forward = _ReplaceLookUp.around(module.forward)


class _ReplaceLookUp(TorchFunctionMode):
    """Replaces `F.embedding` with `_LookUp` while it is active."""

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


class KvReplicas:
    """Sums the gradients of KV heads that several TP ranks hold, as they do when TP exceeds the number of KV heads."""

    def __init__(self, trained: Weights, table: TensorTable, grid: ParallelState) -> None:
        tp_size = grid.groups.tp.size()
        counts = {max(tp_size // tensor.kv_heads, 1) for tensor in table.tensors if tensor.split == Split.KV_HEADS}
        if len(counts) > 1:
            raise NotImplementedError(f"All layers must replicate their KV heads equally, not {sorted(counts)} times.")
        copies = max(counts, default=1)
        self._group = dist.new_subgroups(copies, timeout=COLLECTIVE_TIMEOUT)[0] if copies > 1 else None
        self._parts: list[tuple[Any, tuple[slice, ...]]] = [
            (trained.tensors[shard.local_name], shard.locate(shard.box).index)
            for tensor in table.tensors
            if tensor.split == Split.KV_HEADS
            for shard in trained.layout.shards[tensor.name]
            if shard.rank == trained.rank
        ]

    @contextmanager
    def summed(self) -> Iterator[None]:
        """Sum the replicas' gradients.

        Inside the block only the first replica holds the sum, so the gradient norm counts it once. Afterwards all do.
        The replicas' DP shards cover the same rows, so this also holds after the reduce-scatter.
        """
        if self._group is None or not self._parts:
            yield
            return
        gradients = [parameter.main_grad[index].view(-1) for parameter, index in self._parts]
        total = torch.cat(gradients)
        dist.all_reduce(total, group=self._group)
        sums = list(zip(gradients, total.split([len(gradient) for gradient in gradients]), strict=True))
        for gradient, summed in sums:
            if self._group.rank() == 0:
                gradient.copy_(summed)
            else:
                gradient.zero_()
        yield
        for gradient, summed in sums:
            gradient.copy_(summed)


class OverlappedDDP(DistributedDataParallel):
    """Megatron's DDP, which reduces each bucket of gradients as soon as the last micro-batch completes it.

    Megatron learns in a run's first step when that is, so every pass must give every parameter a gradient.
    """

    def __init__(self, model: PackedGPT, grid: ParallelState) -> None:
        groups = [grid.groups.dp_cp, *([grid.groups.expt_dp] if model.config.num_moe_experts else [])]
        self._is_alone = all(group.size() == 1 for group in groups)
        # overlap_param_gather stays off, so the weights are complete when a step returns, for a sync or a save.
        config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, overlap_grad_reduce=not self._is_alone
        )
        with torch.enable_grad():  # DDP hooks into the autograd graph, which a plugin's import may have turned off
            super().__init__(model.config, config, model)
        accumulate_by_row(model)
        model.config.no_sync_func = self.no_sync
        # With this, a pipeline's later stages reduce after their last send, which would otherwise wait behind it.
        model.config.grad_sync_func = self.start_grad_sync
        self._device = grid.world.device
        fuse_gradient_accumulation(model)

    def no_sync(self) -> AbstractContextManager[None]:
        """Return Megatron's `no_sync`, or a no-op when gradients are off.

        A forward-only pipeline pass never exits this context, and the garbage collector would exit it in a later pass.
        """
        return super().no_sync() if torch.is_grad_enabled() else nullcontext()

    def start_grad_sync(self, *parameters: Any) -> None:
        if not self._is_alone:
            leave_room_for_nccl(self._device)
            super().start_grad_sync()

    def finish_grad_sync(self, **options: Any) -> None:
        if not self._is_alone:  # gloo would copy the whole buffer twice, to sum it over one rank
            super().finish_grad_sync(**options)

    def _start_bucket_group_param_sync(self, bucket_group: Any, force_sync: bool) -> None:
        """Skip the all-gather on a single rank. Relies on the optimizer gathering through this private method."""
        if not self._is_alone:
            super()._start_bucket_group_param_sync(bucket_group, force_sync)
