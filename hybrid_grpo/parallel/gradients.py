"""How gradients reach their float32 buffers, and are summed over the replicas while the backward pass goes on."""

from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.tensor_parallel import layers
from torch import Tensor, nn

from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.model import PackedGPT
from hybrid_grpo_kernels.matmul import add_matmul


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
        model.config.no_sync_func = self.no_sync
        if not model.config.gradient_accumulation_fusion:
            _accumulate_in_the_product(model)

    def finish_grad_sync(self, **options: Any) -> None:
        if not self._is_alone:  # gloo would copy the whole buffer twice, to sum it over one rank
            super().finish_grad_sync(**options)

    def _start_bucket_group_param_sync(self, bucket_group: Any, force_sync: bool) -> None:
        """Private: the optimizer gathers the updated weights through it. A lone rank has written them all itself."""
        if not self._is_alone:
            super()._start_bucket_group_param_sync(bucket_group, force_sync)


def _accumulate_in_the_product(model: nn.Module) -> None:
    """A linear's weight gradient is then neither rounded to bfloat16 nor stored before it is added.

    Megatron leaves that one product to apex, by this name in its module.
    """

    def accumulate(inputs: Tensor, output_grad: Tensor, total: Tensor) -> None:
        add_matmul(total, output_grad.T, inputs)

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=accumulate)
    for linear in model.modules():
        if isinstance(linear, layers.ColumnParallelLinear | layers.RowParallelLinear):
            linear.gradient_accumulation_fusion = True
