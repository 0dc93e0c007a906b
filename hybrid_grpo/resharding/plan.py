"""Plans the slice copies from one layout to another. A plan needs only shapes, and is the same on every rank."""

from collections import Counter, defaultdict
from functools import cache
from itertools import combinations
from typing import NamedTuple

from hybrid_grpo.resharding.layout import EVERY_RANK, Box, Layout, LayoutError, Shard, describe_difference


class Region(NamedTuple):
    """A box of one rank's local tensor."""

    rank: int
    name: str
    box: Box

    def along(self, dim: int, offset: int, size: int) -> "Region":
        return Region(self.rank, self.name, self.box.along(dim, offset, size))


class Copy(NamedTuple):
    source: Region
    target: Region

    @property
    def numel(self) -> int:
        return self.target.box.numel

    @property
    def is_local(self) -> bool:
        return self.source.rank == self.target.rank


def plan(source: Layout, target: Layout) -> list[Copy]:
    """Return copies that write each element of each target shard exactly once.

    A rank copies from itself where it can. Otherwise the sender is the holder that has sent the least so far.
    """
    if difference := describe_difference(target.shapes, source.shapes):
        raise LayoutError(f"the source's tensors are not the target's: {difference}")
    copies = []
    sent: Counter[int] = Counter()
    # Thousands of experts are split in the same few ways, and have the same offsets in every layer.
    disjoint, overlaps, locate = cache(_disjoint), cache(_overlaps), cache(Box.moved)
    for name in target.shapes:
        replicas: dict[Box, dict[int, Shard]] = defaultdict(dict)
        for shard in source.shards.get(name, ()):
            replicas[shard.box].setdefault(shard.rank, shard)
        boxes, holders_of = tuple(replicas), list(replicas.values())
        if not disjoint(boxes):
            raise LayoutError(f"the source's shards of {name} overlap without being equal")
        for wanted in target.shards[name]:
            if (parts := overlaps(boxes, wanted.box)) is None:
                raise LayoutError(f"the source lacks part of {name} that rank {wanted.rank} needs")
            for index, part in parts:
                holders, sender = holders_of[index], wanted.rank
                if (holder := holders.get(sender) or holders.get(EVERY_RANK)) is None:
                    sender = min(holders, key=sent.__getitem__)
                    holder = holders[sender]
                    sent[sender] += part.numel
                copies.append(
                    Copy(
                        Region(sender, holder.local_name, locate(part, holder.box.start, holder.local_start)),
                        Region(wanted.rank, wanted.local_name, locate(part, wanted.box.start, wanted.local_start)),
                    )
                )
    return copies


def _disjoint(boxes: tuple[Box, ...]) -> bool:
    return not any(one.overlap(other) for one, other in combinations(boxes, 2))


def _overlaps(boxes: tuple[Box, ...], wanted: Box) -> list[tuple[int, Box]] | None:
    """Return the parts of `wanted`, each with the index of the box that has it, or None if the boxes leave a gap."""
    parts = [(index, part) for index, box in enumerate(boxes) if (part := box.overlap(wanted))]
    return parts if sum(part.numel for _, part in parts) == wanted.numel else None
