"""Runs a plan, with one bucket of extra memory per rank."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist

from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.world import World
from hybrid_grpo.resharding.plan import Copy


class Sliceable(Protocol):
    """A tensor, or one in a file that is read as it is sliced."""

    def __getitem__(self, index: tuple[slice, ...], /) -> torch.Tensor: ...


@dataclass(frozen=True)
class Round:
    """One rank's part in one all-to-all, each list in the order of the other end's rank."""

    sends: list[Copy]
    receives: list[Copy]


class Transfer:
    """A plan, cut into bucket-sized rounds once and run as often as the weights change.

    All ranks run it together, unless every copy is local. Values travel as `dtype`.
    """

    def __init__(self, copies: Sequence[Copy], world: World, dtype: torch.dtype, bucket_bytes: int) -> None:
        self._world, self._dtype = world, dtype
        self.total_bytes = sum(copy.numel for copy in copies) * dtype.itemsize  # written, over all ranks
        capacity = max(bucket_bytes // dtype.itemsize, 1)
        # Local copies are cut too: a read from a file, or a copy between devices, makes a temporary.
        self._local = list(_cut((c for c in copies if c.is_local and c.target.rank == world.rank), capacity))
        self._rounds = [
            Round(
                sorted((copy for copy in batch if copy.source.rank == world.rank), key=lambda copy: copy.target.rank),
                sorted((copy for copy in batch if copy.target.rank == world.rank), key=lambda copy: copy.source.rank),
            )
            for batch in rounds((copy for copy in copies if not copy.is_local), capacity)
        ]

    @torch.no_grad()
    def run(self, source: Mapping[str, Sliceable], target: Mapping[str, torch.Tensor]) -> None:
        for copy in self._local:
            target[copy.target.name][copy.target.box.index].copy_(source[copy.source.name][copy.source.box.index])
            progress.advance()
        needed = max((sum(copy.numel for copy in turn.sends + turn.receives) for turn in self._rounds), default=0)
        bucket = torch.empty(needed, dtype=self._dtype, device=self._world.device)
        for turn in self._rounds:
            self._exchange(turn, bucket, source, target)
            progress.advance()

    def _exchange(
        self, turn: Round, bucket: torch.Tensor, source: Mapping[str, Sliceable], target: Mapping[str, torch.Tensor]
    ) -> None:
        to_rank, from_rank = [0] * self._world.size, [0] * self._world.size
        for copy in turn.sends:
            to_rank[copy.target.rank] += copy.numel
        for copy in turn.receives:
            from_rank[copy.source.rank] += copy.numel
        outgoing, incoming = bucket[: sum(to_rank) + sum(from_rank)].split([sum(to_rank), sum(from_rank)])
        for copy, slot in _slots(turn.sends, outgoing):
            slot.copy_(source[copy.source.name][copy.source.box.index])
        dist.all_to_all_single(incoming, outgoing, from_rank, to_rank)
        for copy, slot in _slots(turn.receives, incoming):
            target[copy.target.name][copy.target.box.index].copy_(slot)


def rounds(copies: Iterable[Copy], capacity: int) -> list[list[Copy]]:
    """Batches of copies in which no rank sends and receives more than `capacity` elements in all.

    Each receiver fills them from the first, so that receivers work at once even if the plan names them in turn.
    """
    batches: defaultdict[int, list[Copy]] = defaultdict(list)
    load: Counter[tuple[int, int]] = Counter()  # by batch and rank
    reached: Counter[int] = Counter()  # each receiver's latest batch
    for copy in _cut(copies, capacity):
        sender, receiver, size = copy.source.rank, copy.target.rank, copy.numel
        turn = reached[receiver]
        while max(load[turn, sender], load[turn, receiver]) + size > capacity:
            turn += 1
        reached[receiver] = turn
        batches[turn].append(copy)
        load[turn, sender] += size
        load[turn, receiver] += size
    return list(batches.values())


def _cut(copies: Iterable[Copy], capacity: int) -> Iterator[Copy]:
    """The same copies in pieces of at most `capacity` elements, cut along the outermost dimension that allows it."""
    for copy in copies:
        if copy.numel <= capacity:
            yield copy
            continue
        dim, length = next((dim, length) for dim, length in enumerate(copy.target.box.size) if length > 1)
        stride = max(capacity // (copy.numel // length), 1)
        spans = [(dim, offset, min(stride, length - offset)) for offset in range(0, length, stride)]
        yield from _cut((Copy(copy.source.along(*span), copy.target.along(*span)) for span in spans), capacity)


def _slots(copies: list[Copy], buffer: torch.Tensor) -> Iterator[tuple[Copy, torch.Tensor]]:
    offset = 0
    for copy in copies:
        yield copy, buffer[offset : offset + copy.numel].view(copy.target.box.size)
        offset += copy.numel
