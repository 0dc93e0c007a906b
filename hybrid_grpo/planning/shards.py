"""How many parameters a rank holds, counted in the layouts that the engines are built from."""

from dataclasses import dataclass, field
from functools import lru_cache
from math import prod

from hybrid_grpo.models.architecture import Architecture
from hybrid_grpo.resharding.model_layouts import Seat, pipeline_stages, sharded_layout


@dataclass(frozen=True)
class Shards:
    table: Architecture
    _counted: dict[tuple[int, int, int], int] = field(default_factory=dict)

    @property
    def whole(self) -> int:
        """In a checkpoint: no padding, and no copies."""
        return sum(prod(tensor.shape) for tensor in self.table.tensors)

    def on_rank(self, tp: int, pp: int = 1, stage: int = 0) -> int:
        """All the ranks of a stage hold equally many."""
        if (tp, pp, stage) not in self._counted:
            seat = Seat(0, tp, pipeline_stages(self.table.dims.layers, pp)[stage], pp > 1 and stage == pp - 1)
            shapes = sharded_layout(self.table, [seat]).local_shapes[0]
            self._counted[tp, pp, stage] = sum(map(prod, shapes.values()))
        return self._counted[tp, pp, stage]


@lru_cache(maxsize=8)
def shards_of(table: Architecture) -> Shards:
    """Advice plans one model many times over."""
    return Shards(table)
