"""The state inside Megatron's distributed optimizer, as `Weights` that any layout can save or load.

Megatron's own state dicts tie it to Megatron's QKV order, gather it over DP, and give all tensors one step counter
when they are loaded without Transformer Engine.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from torch import Tensor

from hybrid_grpo.models.architecture import HEAD
from hybrid_grpo.resharding.flat_parts import flat_layout, flat_views
from hybrid_grpo.resharding.origins import MASTER, MOMENTS
from hybrid_grpo.resharding.weights import Weights
from hybrid_grpo.runtime.world import World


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
