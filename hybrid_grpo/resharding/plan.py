"""The slice copies that turn one layout into another. A plan needs shapes alone, and is the same on every rank."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

from hybrid_grpo.resharding.layout import EVERY_RANK, Box, Layout, LayoutError, Shard, describe_difference


@dataclass(frozen=True, slots=True)
class Region:
    """A box of one rank's local tensor."""

    rank: int
    name: str
    box: Box

    def along(self, dim: int, offset: int, size: int) -> "Region":
        return Region(self.rank, self.name, self.box.along(dim, offset, size))


@dataclass(frozen=True, slots=True)
class Copy:
    source: Region
    target: Region

    @property
    def numel(self) -> int:
        return self.target.box.numel

    @property
    def is_local(self) -> bool:
        return self.source.rank == self.target.rank


def plan(source: Layout, target: Layout) -> list[Copy]:
    """Copies that write each element of each target shard once.

    A rank takes from itself what it has; of the other holders, the one that has sent least so far sends.
    """
    if difference := describe_difference(target.shapes, source.shapes):
        raise LayoutError(f"the source's tensors are not the target's: {difference}")
    copies = []
    sent: Counter[int] = Counter()
    for name in target.shapes:
        replicas = _replicas(name, source.shards.get(name, ()))
        for wanted in target.shards[name]:
            parts = [(part, holders) for box, holders in replicas.items() if (part := box.overlap(wanted.box))]
            if sum(part.numel for part, _ in parts) != wanted.box.numel:
                raise LayoutError(f"the source lacks part of {name} that rank {wanted.rank} needs")
            for part, holders in parts:
                holder = next((shard for shard in holders if shard.rank in (wanted.rank, EVERY_RANK)), None)
                sender = wanted.rank
                if holder is None:
                    holder = min(holders, key=lambda shard: sent[shard.rank])
                    sender = holder.rank
                    sent[sender] += part.numel
                copies.append(
                    Copy(
                        Region(sender, holder.local_name, holder.locate(part)),
                        Region(wanted.rank, wanted.local_name, wanted.locate(part)),
                    )
                )
    return copies


def _replicas(name: str, shards: Iterable[Shard]) -> dict[Box, list[Shard]]:
    replicas = defaultdict(list)
    for shard in shards:
        replicas[shard.box].append(shard)
    if any(one.overlap(other) for one, other in combinations(replicas, 2)):
        raise LayoutError(f"the source's shards of {name} overlap without being equal")
    return replicas
