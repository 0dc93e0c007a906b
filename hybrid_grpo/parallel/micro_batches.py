"""A rank's packed rows for one pass over a step's examples."""

from collections.abc import Sequence
from dataclasses import dataclass

from hybrid_grpo.parallel.division import divide
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.packing import Example, PackedRow, pack
from hybrid_grpo.parallel.router_replay import with_routes


@dataclass(frozen=True)
class MicroBatch:
    indices: Sequence[int]  # of its examples among the step's
    row: PackedRow


def own_micro_batches(examples: Sequence[Example], grid: Grid, tokens: int | None, least: int = 1) -> list[MicroBatch]:
    """Empty rows make up the `least` that a pass needs for its collectives.

    Ranks that share experts trade tokens in every layer of every row, so they all get equally many rows.
    """
    dp, cp, stages = grid.groups.dp, grid.groups.cp, grid.groups.pp.size()
    multiple = grid.groups.tp.size() if grid.sequence_parallel else 1
    padded_to = multiple * cp.size()
    limit = tokens and max(tokens // padded_to, 1) * padded_to
    examples = with_routes(examples)
    rows = divide(examples, dp.rank(), dp.size(), limit, stages, in_step=grid.groups.ep.size() > 1)
    return [
        MicroBatch(indices, pack([examples[i] for i in indices], multiple, grid.world.device, cp.rank(), cp.size()))
        for indices in rows or [[]] * least
    ]
