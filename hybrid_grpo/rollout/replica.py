"""The ranks that run one copy of a sampler together."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import torch.distributed as dist

from hybrid_grpo.runtime.world import COLLECTIVE_TIMEOUT, PATIENT, World

_COUNTERS = count()  # per process, since the store outlives a sampler


@dataclass(frozen=True)
class Replica:
    """Each of its ranks runs a scheduler of its own, so one leader decides what all of them submit, and when."""

    index: int
    count: int
    is_leader: bool  # the leader also runs the rewards
    group: dist.ProcessGroup | None  # None for a replica of one rank
    capacity: int | None = None  # requests that it runs at once; None if that is all that it is given
    store: dist.Store | None = None

    @classmethod
    def form(cls, world: World, size: int, capacity: int | None = None) -> "Replica":
        """All ranks call this together. Consecutive ranks form a replica."""
        group = None
        if size > 1:
            group, _ = dist.new_subgroups(size, backend="gloo", timeout=COLLECTIVE_TIMEOUT, group_desc=PATIENT)
        store = world.control.get_group_store() if capacity and world.control else None
        return cls(world.rank // size, world.size // size, world.rank % size == 0, group, capacity, store)

    def from_leader[T](self, value: T) -> T:
        """The leader's value, on every rank of the replica. Call it between engine steps."""
        box = [value]
        if self.group is not None:
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def new_counter(self) -> Callable[[], int]:
        """Every leader calls this, at any time. Their counters hand out 0, 1, 2... between them, and never wait."""
        store, key = self.store, f"counters/{next(_COUNTERS)}"
        assert store is not None
        return lambda: store.add(key, 1) - 1
