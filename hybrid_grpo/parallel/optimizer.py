"""AdamW through Megatron's DDP and distributed optimizer, with the Hugging Face trainer's meanings."""

import math

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from hybrid_grpo.config.algorithm import OptimizerSettings
from hybrid_grpo.models.architecture import Dimensions
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.kv_replicas import KvReplicas
from hybrid_grpo.parallel.model import PackedGPT

CLIP_OFFSET = 1e-6  # as in torch's clip_grad_norm_
MOMENT_BYTES = 8  # Adam's two float32 moments


class Optimizer:
    """Build it after the weights are loaded: the float32 masters are copied from them here."""

    def __init__(self, model: PackedGPT, dims: Dimensions, grid: Grid, settings: OptimizerSettings) -> None:
        # overlap_param_gather stays off, so the weights are whole when step() returns, for a sync or a save.
        ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        with torch.enable_grad():  # DDP hooks into the autograd graph, which a plugin's import may have turned off
            self.ddp = DistributedDataParallel(model.config, ddp_config, model)
        config = OptimizerConfig(
            lr=settings.learning_rate,
            adam_beta1=settings.adam_beta1,
            adam_beta2=settings.adam_beta2,
            adam_eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        self._megatron = get_megatron_optimizer(config, [self.ddp])
        self._kv_replicas = KvReplicas(model, dims, grid)
        self._max_grad_norm = settings.max_grad_norm or math.inf
        for group in self._megatron.param_groups:
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]  # 0 for biases and norms
            group["fused"] = True  # torch's other forms of AdamW make temporaries as large as the parameters

    @property
    def moment_bytes(self) -> int:
        """What the first step will allocate on this rank."""
        return MOMENT_BYTES * sum(shard.numel() for shard in self._megatron.get_parameters())

    def zero_grad(self) -> None:
        self.ddp.zero_grad_buffer()
        self._megatron.zero_grad()

    def step(self, learning_rate: float) -> float:
        """Clip, update, and return the gradient's norm before clipping."""
        # The optimizer's gradients become views of DDP's float32 buffer, so they follow what is done to it below.
        self._megatron.prepare_grads()
        with self._kv_replicas.summed():
            norm = float(self._megatron.get_grad_norm())
        if not math.isfinite(norm):
            raise FloatingPointError(
                f"The gradient's norm is {norm}, so the update was not applied. Lower --learning_rate, and check the "
                "model's weights for NaN."
            )
        if norm + CLIP_OFFSET > self._max_grad_norm:
            self.ddp.scale_gradients(torch.tensor(self._max_grad_norm / (norm + CLIP_OFFSET)))
        for group in self._megatron.param_groups:
            group["lr"] = learning_rate
        self._megatron.step_with_ready_grads()
        return norm
