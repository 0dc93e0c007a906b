"""How gradients reach their float32 buffers, and are summed over the replicas while the backward pass goes on."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

from hybrid_grpo.parallel.embedding import accumulate_by_row
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.linears import fuse_gradient_accumulation
from hybrid_grpo.parallel.model import PackedGPT


class Replicated(DistributedDataParallel):
    """In a rank's last micro-batch, each bucket of gradients is sent off as soon as it is complete.

    Megatron learns in a run's first step when that is, so every pass must give every parameter a gradient.
    """

    def __init__(self, model: PackedGPT, grid: Grid) -> None:
        groups = [grid.groups.dp_cp, *([grid.groups.expt_dp] if model.config.num_moe_experts else [])]
        self._is_alone = all(group.size() == 1 for group in groups)
        # overlap_param_gather stays off, so the weights are whole when a step returns, for a sync or a save.
        config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, overlap_grad_reduce=not self._is_alone
        )
        with torch.enable_grad():  # DDP hooks into the autograd graph, which a plugin's import may have turned off
            super().__init__(model.config, config, model)
        accumulate_by_row(model)
        model.config.no_sync_func = self.no_sync
        fuse_gradient_accumulation(model)

    def no_sync(self) -> AbstractContextManager[None]:
        """A pipeline's pass with no backward never leaves this. The garbage collector would, in some later pass."""
        return super().no_sync() if torch.is_grad_enabled() else nullcontext()

    def finish_grad_sync(self, **options: Any) -> None:
        if not self._is_alone:  # gloo would copy the whole buffer twice, to sum it over one rank
            super().finish_grad_sync(**options)

    def _start_bucket_group_param_sync(self, bucket_group: Any, force_sync: bool) -> None:
        """Private: the optimizer gathers the updated weights through it. A lone rank has written them all itself."""
        if not self._is_alone:
            super()._start_bucket_group_param_sync(bucket_group, force_sync)
