"""Which replica samples which group, so that none waits long for another."""

from collections.abc import Sequence
from itertools import batched
from math import ceil

from hybrid_grpo.rollout.replica import Replica


def spread(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Places in `lengths`, as `count` shares whose sizes differ by one at most and whose sums are close."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for hand in batched(sorted(range(len(lengths)), key=lambda place: -lengths[place]), count):
        for place, index in zip(hand, sorted(range(count), key=loads.__getitem__), strict=False):
            shares[index].append(place)
            loads[index] += lengths[place]
    return [sorted(share) for share in shares]


class Backlog:
    """A leader's view of the groups that no replica has begun.

    As many as the replicas run at once are dealt out by prompt length, the same way every time. No one knows how long
    completions will be, so each further group goes to the first replica that has room for it.
    """

    def __init__(self, replica: Replica, prompt_lengths: Sequence[int], group_size: int) -> None:
        places = range(len(prompt_lengths))
        self._capacity, self._group_size = replica.capacity or 0, group_size
        dealt = ceil(self._capacity / group_size) * replica.count if self._capacity and replica.count > 1 else None
        self._mine = spread(prompt_lengths[:dealt], replica.count)[replica.index]
        # The longest first, so that what is left at the end is cheap.
        self._rest = sorted(places[dealt:], key=lambda place: -prompt_lengths[place]) if dealt else []
        self._next = replica.new_counter() if self._rest else None

    def __bool__(self) -> bool:
        """Whether there may be more to take."""
        return bool(self._mine or self._next)

    def take(self, unfinished: int) -> list[int]:
        """The places of the groups to begin now, on a replica with so many unfinished completions."""
        taken, self._mine = self._mine, []
        while self._next and unfinished + len(taken) * self._group_size < self._capacity:
            if (number := self._next()) < len(self._rest):
                taken.append(self._rest[number])
            else:
                self._next = None
        return taken
