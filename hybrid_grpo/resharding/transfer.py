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
    """One rank's part in one all-to-all. Each list is sorted by the peer's rank."""

    sends: list[Copy]
    receives: list[Copy]


class Transfer:
    """A plan, split once into bucket-sized rounds, and run whenever the weights change.

    All ranks must run it together, unless every copy is local. Values are sent as `dtype`.
    """

    def __init__(self, copies: Sequence[Copy], world: World, dtype: torch.dtype, bucket_bytes: int) -> None:
        self._world, self._dtype = world, dtype
        self.total_bytes = sum(copy.numel for copy in copies) * dtype.itemsize  # written, over all ranks
        capacity = max(bucket_bytes // dtype.itemsize, 1)
        # Local copies are split too: a read from a file, or a copy between devices, makes a temporary.
        self._local = list(_split_copies((c for c in copies if c.is_local and c.target.rank == world.rank), capacity))
        self._rounds = [
            Round(
                sorted((copy for copy in batch if copy.source.rank == world.rank), key=lambda copy: copy.target.rank),
                sorted((copy for copy in batch if copy.target.rank == world.rank), key=lambda copy: copy.source.rank),
            )
            for batch in rounds((copy for copy in copies if not copy.is_local), capacity)
        ]

    @torch.no_grad()
    def run(self, source: Mapping[str, Sliceable], target: Mapping[str, torch.Tensor]) -> None:
        """Copy from this rank's `source` tensors and its peers' into its `target` tensors. Both are by local name."""
        for copy in self._local:
            target[copy.target.name][copy.target.box.index].copy_(source[copy.source.name][copy.source.box.index])
            progress.advance()
        needed = max((sum(copy.numel for copy in round_.sends + round_.receives) for round_ in self._rounds), default=0)
        bucket = torch.empty(needed, dtype=self._dtype, device=self._world.device)
        for round_ in self._rounds:
            self._exchange(round_, bucket, source, target)
            progress.advance()

    def _exchange(
        self, round_: Round, bucket: torch.Tensor, source: Mapping[str, Sliceable], target: Mapping[str, torch.Tensor]
    ) -> None:
        to_rank, from_rank = [0] * self._world.size, [0] * self._world.size
        for copy in round_.sends:
            to_rank[copy.target.rank] += copy.numel
        for copy in round_.receives:
            from_rank[copy.source.rank] += copy.numel
        outgoing, incoming = bucket[: sum(to_rank) + sum(from_rank)].split([sum(to_rank), sum(from_rank)])
        for copy, slot in _bucket_views(round_.sends, outgoing):
            slot.copy_(source[copy.source.name][copy.source.box.index])
        dist.all_to_all_single(sendable(incoming), sendable(outgoing), from_rank, to_rank)
        for copy, slot in _bucket_views(round_.receives, incoming):
            target[copy.target.name][copy.target.box.index].copy_(slot)


def sendable(flat: torch.Tensor) -> torch.Tensor:
    """Return a view that every backend can send. gloo has no FP8 type."""
    return flat.view(torch.uint8) if flat.element_size() == 1 else flat


def rounds(copies: Iterable[Copy], capacity: int) -> list[list[Copy]]:
    """Return batches of copies in which no rank sends and receives more than `capacity` elements in total.

    Each receiver starts at the first batch, so receivers work in parallel even if the plan lists them one by one.
    """
    batches: defaultdict[int, list[Copy]] = defaultdict(list)
    load: Counter[tuple[int, int]] = Counter()  # by batch and rank
    reached: Counter[int] = Counter()  # each receiver's latest batch
    for copy in _split_copies(copies, capacity):
        sender, receiver, size = copy.source.rank, copy.target.rank, copy.numel
        round_index = reached[receiver]
        while max(load[round_index, sender], load[round_index, receiver]) + size > capacity:
            round_index += 1
        reached[receiver] = round_index
        batches[round_index].append(copy)
        load[round_index, sender] += size
        load[round_index, receiver] += size
    return list(batches.values())


def _split_copies(copies: Iterable[Copy], capacity: int) -> Iterator[Copy]:
    """Yield the copies in pieces of at most `capacity` elements, split along the outermost possible dimension."""
    for copy in copies:
        if copy.numel <= capacity:
            yield copy
            continue
        dim, length = next((dim, length) for dim, length in enumerate(copy.target.box.size) if length > 1)
        stride = max(capacity // (copy.numel // length), 1)
        spans = [(dim, offset, min(stride, length - offset)) for offset in range(0, length, stride)]
        yield from _split_copies((Copy(copy.source.along(*span), copy.target.along(*span)) for span in spans), capacity)


def _bucket_views(copies: list[Copy], buffer: torch.Tensor) -> Iterator[tuple[Copy, torch.Tensor]]:
    offset = 0
    for copy in copies:
        yield copy, buffer[offset : offset + copy.numel].view(copy.target.box.size)
        offset += copy.numel
