"""AdamW through Megatron's DDP and distributed optimizer, with the Hugging Face trainer's meanings."""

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
from hybrid_grpo.distributed.memory import Phase, explaining_memory
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import CollectiveError
from hybrid_grpo.models.spec import HEAD, Architecture
from hybrid_grpo.parallel.ddp import KvReplicas, OverlappedDDP
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.offload import FreeableStorage
from hybrid_grpo.resharding.initial_weights import MASTER, MOMENTS
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import flat_layout, flat_views


class Diverged(CollectiveError):
    """Too many steps in a row were skipped. The weights are suspect, so they are not saved."""


@dataclass
class SkippedSteps:
    """They count as steps for the schedule, the data and `policy_version`, but not for Adam's bias correction."""

    total: int = 0
    in_a_row: int = 0

    def note(self, skipped: bool) -> None:
        self.total, self.in_a_row = self.total + skipped, self.in_a_row + 1 if skipped else 0

    def state(self) -> dict[str, Any]:
        return {"total": self.total, "in_a_row": self.in_a_row}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.total, self.in_a_row = state["total"], state["in_a_row"]

    def check(self, limit: int, step: int, checkpoints: Mapping[int, Path]) -> None:
        """Raises Diverged once `limit` steps in a row, ending with `step`, were skipped."""
        if self.in_a_row < limit:
            return
        last_update = step - self.in_a_row
        proved = [saved for saved in checkpoints if saved < last_update]
        notes = [f"The last good checkpoint is {checkpoints[max(proved)]}."] if proved else []
        if last_update in checkpoints:
            notes.append(f"{checkpoints[last_update]} is whole, but holds the weights with which they began.")
        raise Diverged(
            f"The loss or the gradient was not finite in {self.in_a_row} steps in a row, up to step {step}, so the run "
            f"stops (--max_skipped_steps). Those updates were skipped. {' '.join(notes) or 'There is no checkpoint.'} "
            "Lower --learning_rate, and check the rewards for huge values and the model's weights for NaN."
        )


# The state inside Megatron's distributed optimizer, as `Weights` that any layout can save or load.
#
# Megatron's own state dicts tie it to Megatron's QKV order, gather it over DP, and give all tensors one step counter
# when they are loaded without Transformer Engine.


@dataclass(frozen=True)
class _Run:
    """This DP rank's part of a parameter."""

    span: range
    master: Tensor  # flat and float32; in a float32 run, usually the parameter's own memory
    adam: Any


class AdamState:
    def __init__(self, optimizers: Sequence[Any], trained: Weights, world: World) -> None:
        """Experts have a distributed optimizer of their own, since fewer ranks share their state."""
        self._trained, self._world = trained, world
        self._runs = {name: run for distributed in optimizers for name, run in _runs(distributed, trained)}

    def for_saving(self) -> dict[str, Weights]:
        """All ranks call this together. A tied head's second copy is left out: it is cut at other places."""
        is_copy = HEAD not in self._trained.layout.shapes
        return self._weights({name: run for name, run in self._runs.items() if not (is_copy and name == HEAD)})

    def for_loading(self, steps: int) -> dict[str, Weights]:
        """All ranks call this together. Sets the count behind Adam's bias correction."""
        weights = self._weights(self._runs)
        for run in self._runs.values():
            if isinstance(run.adam, torch.optim.Adam):
                run.adam.state[run.master]["step"].fill_(steps)
            else:  # the fused Adams of Transformer Engine and apex count by group
                for group in run.adam.param_groups:
                    group["step"] = steps
        return weights

    def _weights(self, runs: dict[str, _Run]) -> dict[str, Weights]:
        spans, rank = {name: run.span for name, run in runs.items()}, self._world.rank
        layout = flat_layout(self._trained.layout, self._world.gather(spans))
        flat = {MASTER: {name: run.master.detach() for name, run in runs.items()}}
        flat |= {kind: {name: self._moments(run)[kind] for name, run in runs.items()} for kind in MOMENTS}
        shapes = self._trained.layout.local_shapes[rank]
        return {kind: Weights(layout, rank, flat_views(shapes, spans, runs)) for kind, runs in flat.items()}

    def _moments(self, run: _Run) -> dict[str, Tensor]:
        """Adam makes them at its first step, unless they are there."""
        state = run.adam.state[run.master]
        if not state:
            state |= {kind: torch.zeros_like(run.master) for kind in MOMENTS}
            if isinstance(run.adam, torch.optim.Adam):
                state["step"] = run.master.new_zeros(())
        return state


def _runs(distributed: Any, trained: Weights) -> Iterator[tuple[str, _Run]]:
    """Relies on the optimizer's private map from a parameter to the range of it that this rank updates."""
    outer = distributed.optimizer
    offloaded = isinstance(outer, HybridDeviceOptimizer)
    adam = outer.cpu_optimizers[0] if offloaded and outer.cpu_optimizers else outer
    for name, parameter in trained.tensors.items():
        if place := distributed.model_param_group_index_map.get(parameter):
            span = distributed._get_model_param_range_map(parameter)["param"]
            part = outer.param_groups[place[0]]["params"][place[1]]
            yield name, _Run(range(span.start, span.end), outer.param_to_inner_param[part] if offloaded else part, adam)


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
        grid: ParallelState,
        settings: OptimizerSettings,
        on_host: bool,
    ) -> None:
        self.ddp = OverlappedDDP(model, grid)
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
        self._gradients = FreeableStorage(
            buffer.grad_data for buffer in self.ddp.buffers + self.ddp.expert_parallel_buffers
        )
        self._kv_replicas = KvReplicas(trained, table, grid)
        self.skips = SkippedSteps()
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
