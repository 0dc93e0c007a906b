"""How many parameters a rank holds, counted in the layouts that the engines are built from."""

from functools import lru_cache
from math import prod

from hybrid_grpo.config.mesh import Mesh
from hybrid_grpo.models.architecture import Architecture
from hybrid_grpo.resharding.model_layouts import Seat, pipeline_stages, sharded_layout


class Shards:
    """Experts are counted apart: they are most of a table, every layer has the same, and they divide evenly."""

    def __init__(self, table: Architecture) -> None:
        self._dims = table.dims
        self._dense = Architecture(table.dims, tuple(tensor for tensor in table.tensors if tensor.expert is None))
        self._experts = sum(prod(tensor.shape) for tensor in table.tensors if tensor.expert is not None)
        self._counted: dict[tuple[int, int, int], int] = {}
        # In a checkpoint: no padding, and no copies.
        self.whole = self._experts + sum(prod(tensor.shape) for tensor in self._dense.tensors)

    def on_sampler(self, tp: int) -> int:
        """vLLM splits each expert over its TP ranks."""
        return self.dense(Mesh(tp), 0) + self._experts // tp

    def on_trainer(self, mesh: Mesh, stage: int) -> int:
        """All the ranks of a stage hold equally many."""
        return self.dense(mesh, stage) + self.experts(mesh, stage)

    def dense(self, mesh: Mesh, stage: int) -> int:
        if (key := (mesh.tp, mesh.pp, stage)) not in self._counted:
            seat = Seat(0, mesh.tp, self._layers(mesh, stage), mesh.pp > 1 and stage == mesh.pp - 1)
            self._counted[key] = sum(map(prod, sharded_layout(self._dense, [seat]).local_shapes[0].values()))
        return self._counted[key]

    def experts(self, mesh: Mesh, stage: int) -> int:
        return self._experts and self._experts // self._dims.layers * len(self._layers(mesh, stage)) // mesh.ep

    def _layers(self, mesh: Mesh, stage: int) -> range:
        return pipeline_stages(self._dims.layers, mesh.pp)[stage]


@lru_cache(maxsize=8)
def shards_of(table: Architecture) -> Shards:
    """Advice plans one model many times over."""
    return Shards(table)
