"""AdamW through Megatron's DDP and distributed optimizer, with the Hugging Face trainer's meanings."""

import gc
import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from hybrid_grpo.config.algorithm import OptimizerSettings
from hybrid_grpo.models.architecture import Architecture
from hybrid_grpo.parallel.adam_state import AdamState
from hybrid_grpo.parallel.gradients import Replicated
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.kv_replicas import KvReplicas
from hybrid_grpo.parallel.model import PackedGPT
from hybrid_grpo.parallel.offload import Releasable
from hybrid_grpo.parallel.skips import Skips
from hybrid_grpo.resharding.weights import Weights
from hybrid_grpo.runtime.memory import Phase, explaining_memory
from hybrid_grpo.runtime.world import World

CLIP_OFFSET = 1e-6  # as in torch's clip_grad_norm_
# Not pinned: torch rounds pinned memory up to powers of two, and a 72B model's state is 1.1 TB as it is.
ON_HOST = {
    "optimizer_cpu_offload": True,
    "optimizer_offload_fraction": 1.0,
    "use_precision_aware_optimizer": True,
    "pin_cpu_grads": False,
    "pin_cpu_params": False,
}


class Optimizer:
    """Build it after the weights are loaded: the float32 masters are copied from them here.

    `trained` is the model's weights or its adapters, and `table` describes them.
    """

    def __init__(
        self,
        model: PackedGPT,
        trained: Weights,
        table: Architecture,
        grid: Grid,
        settings: OptimizerSettings,
        on_host: bool,
    ) -> None:
        self.ddp = Replicated(model, grid)
        config = OptimizerConfig(
            lr=settings.learning_rate,
            adam_beta1=settings.adam_beta1,
            adam_beta2=settings.adam_beta2,
            adam_eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
            **(ON_HOST if on_host else {}),
        )
        self._megatron = get_megatron_optimizer(config, [self.ddp])
        if on_host:
            gc.collect()  # Megatron builds the host's optimizer twice, and the first, with its masters, is a cycle
        self.trained, self.state = trained, AdamState(self._megatron.chained_optimizers, trained, grid.world)
        self._gradients = Releasable(buffer.grad_data for buffer in self.ddp.buffers + self.ddp.expert_parallel_buffers)
        self._kv_replicas = KvReplicas(trained, table, grid)
        self.skips = Skips()
        self._max_grad_norm = settings.max_grad_norm or math.inf
        beside_a_gpu = on_host and grid.world.device.type == "cuda"
        self._threads = own_cores(grid.world) if beside_a_gpu else torch.get_num_threads()
        for group in self._megatron.param_groups:
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]  # 0 for biases and norms
            group["fused"] = True  # torch's other forms of AdamW make temporaries as large as the parameters

    def release_gradients(self) -> None:
        """Until the next zero_grad()."""
        self._gradients.release()

    @explaining_memory(Phase.UPDATE)
    def zero_grad(self) -> None:
        self._gradients.regrow()
        self.ddp.zero_grad_buffer()
        self._megatron.zero_grad()

    @explaining_memory(Phase.UPDATE)
    def step(self, learning_rate: float, loss: float) -> float:
        """Clip, update, and return the gradient's norm before clipping. If it or `loss` isn't finite, nothing moves."""
        # The optimizer's gradients become views of DDP's float32 buffer, so they follow what is done to it below.
        self._megatron.prepare_grads()
        with self._kv_replicas.summed():
            norm = float(self._megatron.get_grad_norm())
        self.skips.note(not (math.isfinite(norm) and math.isfinite(loss)))
        if self.skips.in_a_row:
            return norm
        if norm + CLIP_OFFSET > self._max_grad_norm:
            self.ddp.scale_gradients(torch.tensor(self._max_grad_norm / (norm + CLIP_OFFSET)))
        for group in self._megatron.param_groups:
            group["lr"] = learning_rate
        with _threads(self._threads):
            self._megatron.step_with_ready_grads()
        return norm


def own_cores(world: World) -> int:
    """This rank's share: srun binds each rank to cores of its own, and other launchers let all run on all."""
    cores = os.sched_getaffinity(0)
    place = socket.gethostname(), cores
    return max(len(cores) // world.gather(place).count(place), 1)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """A GPU's rank otherwise has one, and Adam on the host needs all the memory bandwidth that it can get."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
