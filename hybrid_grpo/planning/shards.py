"""How many parameters a rank holds, counted in the layouts that the engines are built from."""

from dataclasses import dataclass, field
from math import prod

from hybrid_grpo.models.architecture import Architecture
from hybrid_grpo.resharding.model_layouts import Seat, pipeline_stages, sharded_layout


@dataclass(frozen=True)
class Shards:
    table: Architecture
    _counted: dict[tuple[int, int], list[int]] = field(default_factory=dict)

    @property
    def whole(self) -> int:
        """In a checkpoint: no padding, and no copies."""
        return sum(prod(tensor.shape) for tensor in self.table.tensors)

    def per_stage(self, tp: int, pp: int = 1) -> list[int]:
        """All the ranks of a stage hold equally many."""
        if (tp, pp) not in self._counted:
            stages = pipeline_stages(self.table.dims.layers, pp)
            seats = [Seat(0, tp, layers, pp > 1 and layers is stages[-1]) for layers in stages]
            shapes = sharded_layout(self.table, seats).local_shapes
            self._counted[tp, pp] = [sum(map(prod, shapes[stage].values())) for stage in range(pp)]
        return self._counted[tp, pp]
