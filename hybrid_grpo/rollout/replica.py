"""The ranks that run one copy of a sampler together."""

from dataclasses import dataclass

import torch.distributed as dist

from hybrid_grpo.runtime.world import COLLECTIVE_TIMEOUT, World


@dataclass(frozen=True)
class Replica:
    """Each of its ranks runs a scheduler of its own, so one leader decides what all of them submit, and when."""

    index: int
    count: int
    is_leader: bool  # the leader also runs the rewards
    group: dist.ProcessGroup | None  # None for a replica of one rank

    @classmethod
    def form(cls, world: World, size: int) -> "Replica":
        """All ranks call this together. Consecutive ranks form a replica."""
        group = dist.new_subgroups(size, backend="gloo", timeout=COLLECTIVE_TIMEOUT)[0] if size > 1 else None
        return cls(world.rank // size, world.size // size, world.rank % size == 0, group)

    def from_leader[T](self, value: T) -> T:
        """The leader's value, on every rank of the replica. Call it between engine steps."""
        box = [value]
        if self.group is not None:
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]
