"""AdamW through Megatron's distributed optimizer: the update, skipped steps, and the state for checkpoints.

The flags mean what they mean in the Hugging Face Trainer.
"""

import gc
import math
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from torch import Tensor

from hybrid_grpo.config.algorithm import OptimizerSettings
from hybrid_grpo.distributed.memory import Phase, explain_oom
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import CollectiveError
from hybrid_grpo.models.blocks import HEAD
from hybrid_grpo.models.spec import TensorTable
from hybrid_grpo.parallel.ddp import KvReplicas, OverlappedDDP
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.offload import FreeableStorage, PinnedAdamBuffers
from hybrid_grpo.resharding.initial_weights import MASTER, MOMENTS
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import flat_layout, flat_views

CLIP_OFFSET = 1e-6  # as in torch's clip_grad_norm_
CPU_OFFLOAD_CONFIG = {
    "optimizer_cpu_offload": True,
    "optimizer_offload_fraction": 1.0,
    "use_precision_aware_optimizer": True,
    "overlap_cpu_optimizer_d2h_h2d": True,  # each tensor is updated while others are being copied
    # `PinnedAdamBuffers` pins these. torch would round them up to powers of two, and a 72B model's state is 1.1 TB.
    "pin_cpu_grads": False,
    "pin_cpu_params": False,
}


class Diverged(CollectiveError):
    """Too many steps in a row were skipped. The weights are suspect, so they are not saved."""


@dataclass
class SkippedSteps:
    """Counts the steps whose update was skipped because the loss or the gradient was not finite.

    They count as steps for the schedule, the data and `policy_version`, but not for Adam's bias correction.
    """

    total: int = 0
    in_a_row: int = 0

    def record(self, skipped: bool) -> None:
        if skipped:
            self.total += 1
            self.in_a_row += 1
        else:
            self.in_a_row = 0

    def state(self) -> dict[str, Any]:
        return {"total": self.total, "in_a_row": self.in_a_row}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.total, self.in_a_row = state["total"], state["in_a_row"]

    def check(self, limit: int, step: int, checkpoints: Mapping[int, Path]) -> None:
        """Raise Diverged if the last `limit` steps, ending with `step`, were all skipped."""
        if self.in_a_row < limit:
            return
        last_update = step - self.in_a_row
        good = [saved for saved in checkpoints if saved < last_update]
        notes = [f"The last good checkpoint is {checkpoints[max(good)]}."] if good else []
        if last_update in checkpoints:
            notes.append(f"{checkpoints[last_update]} is complete, but its weights gave the first non-finite step.")
        raise Diverged(
            f"The loss or the gradient was not finite in {self.in_a_row} steps in a row, up to step {step}, so the run "
            f"stops (--max_skipped_steps). Those updates were skipped. {' '.join(notes) or 'There is no checkpoint.'} "
            "Lower --learning_rate, and check the rewards for huge values and the model's weights for NaN."
        )


class Optimizer:
    """AdamW with gradient clipping, over the model wrapped in DDP.

    Build it after the weights are loaded, because it copies the float32 master weights from them. A resume overwrites
    both. `trained` is the model's weights or its LoRA adapters, and `table` describes those tensors.
    """

    def __init__(
        self,
        model: PackedGPT,
        trained: Weights,
        table: TensorTable,
        parallel: ParallelState,
        settings: OptimizerSettings,
        on_cpu: bool,
    ) -> None:
        self.ddp = OverlappedDDP(model, parallel)
        config = OptimizerConfig(
            lr=settings.learning_rate,
            adam_beta1=settings.adam_beta1,
            adam_beta2=settings.adam_beta2,
            adam_eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
            **(CPU_OFFLOAD_CONFIG if on_cpu else {}),
        )
        self._megatron = get_megatron_optimizer(config, [self.ddp])
        if on_cpu:
            gc.collect()  # Megatron builds the CPU optimizer twice; a reference cycle keeps the first one's masters
        offloaded_from_gpu = on_cpu and parallel.world.device.type == "cuda"
        self._pinned = [
            PinnedAdamBuffers(each.optimizer, parallel.world.device)
            for each in self._megatron.chained_optimizers
            if offloaded_from_gpu and each.optimizer.cpu_optimizers  # a rank may own no shard
        ]
        self.trained, self.state = trained, AdamState(self._megatron.chained_optimizers, trained, parallel.world)
        self._gradients = FreeableStorage(
            buffer.grad_data for buffer in self.ddp.buffers + self.ddp.expert_parallel_buffers
        )
        self._kv_replicas = KvReplicas(trained, table, parallel)
        self.skips = SkippedSteps()
        self._max_grad_norm = settings.max_grad_norm or math.inf
        self._threads = cores_for_rank(parallel.world) if offloaded_from_gpu else torch.get_num_threads()
        for group in self._megatron.param_groups:
            group["weight_decay"] = settings.weight_decay * group["wd_mult"]  # 0 for biases and norms
            group["fused"] = True  # torch's other forms of AdamW make temporaries as large as the parameters

    def release_gradients(self) -> None:
        """Free the gradient buffers until the next zero_grad()."""
        self._gradients.release()

    @explain_oom(Phase.UPDATE)
    def zero_grad(self) -> None:
        self._gradients.reallocate()
        self.ddp.zero_grad_buffer()
        self._megatron.zero_grad()

    @explain_oom(Phase.UPDATE)
    def step(self, learning_rate: float, loss: float) -> float:
        """Clip the gradient, update the weights, and return the gradient's norm before clipping.

        The update is skipped if the norm or `loss` is not finite.
        """
        # The optimizer's gradients become views of DDP's float32 buffer, so they follow what is done to it below.
        self._megatron.prepare_grads()
        with self._kv_replicas.summed():
            norm = float(self._megatron.get_grad_norm())
        self.skips.record(not (math.isfinite(norm) and math.isfinite(loss)))
        if self.skips.in_a_row:
            return norm
        if norm + CLIP_OFFSET > self._max_grad_norm:
            self.ddp.scale_gradients(torch.tensor(self._max_grad_norm / (norm + CLIP_OFFSET)))
        for group in self._megatron.param_groups:
            group["lr"] = learning_rate
        with _use_threads(self._threads):
            self._megatron.step_with_ready_grads()
        return norm


def cores_for_rank(world: World) -> int:
    """Return this rank's share of the CPU cores.

    srun binds each rank to its own cores. Other launchers let every rank run on every core.
    """
    cores = os.sched_getaffinity(0)
    affinity = socket.gethostname(), cores
    return max(len(cores) // world.gather(affinity).count(affinity), 1)


@contextmanager
def _use_threads(count: int) -> Iterator[None]:
    """Set torch's thread count temporarily. A GPU rank has one thread, and CPU Adam needs all memory bandwidth."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class _OptimizerShard:
    """The range of one parameter that this DP rank updates."""

    span: range
    master: Tensor  # flat and float32; in a float32 run, usually the parameter's own memory
    adam: Any


class AdamState:
    """Exposes the distributed optimizer's state as `Weights`, which any parallel layout can save or load.

    Megatron's own state dicts would tie the state to Megatron's QKV order, gather it over DP, and give all tensors one
    step counter when they are loaded without Transformer Engine.
    """

    def __init__(self, optimizers: Sequence[Any], trained: Weights, world: World) -> None:
        """Take all of Megatron's `optimizers`. Experts have their own, because fewer ranks share their state."""
        self._trained, self._world = trained, world
        self._shards = {name: shard for distributed in optimizers for name, shard in _find_shards(distributed, trained)}

    def for_saving(self) -> dict[str, Weights]:
        """Return views of the master weights and the moments. Call this on all ranks.

        The second copy of a tied lm_head is omitted, because it is sharded at other boundaries than the embedding.
        """
        is_copy = HEAD not in self._trained.layout.shapes
        return self._as_weights({name: shard for name, shard in self._shards.items() if not (is_copy and name == HEAD)})

    def for_loading(self, steps: int) -> dict[str, Weights]:
        """Return views to load the state into, and set Adam's step count to `steps`. Call this on all ranks."""
        weights = self._as_weights(self._shards)
        for shard in self._shards.values():
            if isinstance(shard.adam, torch.optim.Adam):
                shard.adam.state[shard.master]["step"].fill_(steps)
            else:  # the fused Adams of Transformer Engine and apex count by group
                for group in shard.adam.param_groups:
                    group["step"] = steps
        return weights

    def _as_weights(self, shards: dict[str, _OptimizerShard]) -> dict[str, Weights]:
        spans, rank = {name: shard.span for name, shard in shards.items()}, self._world.rank
        layout = flat_layout(self._trained.layout, self._world.gather(spans))
        flat = {MASTER: {name: shard.master.detach() for name, shard in shards.items()}}
        flat |= {kind: {name: self._get_moments(shard)[kind] for name, shard in shards.items()} for kind in MOMENTS}
        shapes = self._trained.layout.local_shapes[rank]
        return {kind: Weights(layout, rank, flat_views(shapes, spans, shards)) for kind, shards in flat.items()}

    def _get_moments(self, shard: _OptimizerShard) -> dict[str, Tensor]:
        """Return a shard's Adam state. Adam only creates it at its first step, so create it here if it is missing."""
        state = shard.adam.state[shard.master]
        if not state:
            state |= {kind: torch.zeros_like(shard.master) for kind in MOMENTS}
            if isinstance(shard.adam, torch.optim.Adam):
                state["step"] = shard.master.new_zeros(())
        return state


def _find_shards(distributed: Any, trained: Weights) -> Iterator[tuple[str, _OptimizerShard]]:
    """Yield this rank's shard of each parameter. Relies on the optimizer's private map from parameters to ranges."""
    outer = distributed.optimizer
    offloaded = isinstance(outer, HybridDeviceOptimizer)
    cpu_adams = {adam.param_groups[0]["params"][0]: adam for adam in outer.cpu_optimizers} if offloaded else {}
    for name, parameter in trained.tensors.items():
        if place := distributed.model_param_group_index_map.get(parameter):
            span = distributed._get_model_param_range_map(parameter)["param"]
            part = outer.param_groups[place[0]]["params"][place[1]]
            master = outer.param_to_inner_param[part] if offloaded else part
            yield name, _OptimizerShard(range(span.start, span.end), master, cpu_adams[master] if offloaded else outer)
