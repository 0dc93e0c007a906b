"""A layout says which rank holds which slice of each checkpoint tensor, and where in which local tensor."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from math import prod

import torch

type Shape = tuple[int, ...]

EVERY_RANK = -1  # the "rank" that holds files, which every rank can read


class LayoutError(Exception):
    """Two layouts, or a layout and its tensors, don't describe the same model."""


@dataclass(frozen=True, slots=True)
class Box:
    """A rectangular part of a tensor."""

    start: Shape
    size: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Box":
        """Return the box that covers a full tensor."""
        return cls((0,) * len(shape), shape)

    @property
    def numel(self) -> int:
        return prod(self.size)

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.size, strict=True))

    def along(self, dim: int, offset: int, size: int) -> "Box":
        """Return the part that starts `offset` into this box along one dimension."""
        return Box(
            (*self.start[:dim], self.start[dim] + offset, *self.start[dim + 1 :]),
            (*self.size[:dim], size, *self.size[dim + 1 :]),
        )

    def moved(self, origin: Shape, to: Shape) -> "Box":
        """Return this box, shifted by `to - origin`."""
        return Box(tuple(start - old + new for start, old, new in zip(self.start, origin, to, strict=True)), self.size)

    def overlap(self, other: "Box") -> "Box | None":
        """Return the intersection of the two boxes, or None if it is empty."""
        start, size = [], []
        for a, a_size, b, b_size in zip(self.start, self.size, other.start, other.size, strict=True):
            start.append(max(a, b))
            size.append(min(a + a_size, b + b_size) - max(a, b))
        return Box(tuple(start), tuple(size)) if min(size) > 0 else None


@dataclass(frozen=True, slots=True)
class Shard:
    """A box of a checkpoint tensor, held by a rank."""

    rank: int
    box: Box
    local_name: str
    local_start: Shape  # where the box's first element is in the local tensor

    def locate(self, part: Box) -> Box:
        """Return where a part of this shard is in the local tensor."""
        return part.moved(self.box.start, self.local_start)


@dataclass(frozen=True)
class Layout:
    """Where each checkpoint tensor is held.

    Any two shards of a tensor are either equal (replicas) or disjoint. Local elements outside every shard are padding.
    """

    shapes: Mapping[str, Shape]  # by checkpoint name
    shards: Mapping[str, tuple[Shard, ...]]  # by checkpoint name
    local_shapes: Mapping[int, Mapping[str, Shape]]  # by rank, then local name
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # by checkpoint name, if it is not the run's

    def only(self, names: Collection[str]) -> "Layout":
        """Return the layout of only these checkpoint tensors."""
        shapes = {name: self.shapes[name] for name in names}
        return replace(self, shapes=shapes, shards={name: self.shards[name] for name in names})

    def by_dtype(self, default: torch.dtype) -> dict[torch.dtype, "Layout"]:
        """Split the layout into one for each dtype, since a transfer sends all its values as one dtype."""
        names = defaultdict(list)
        for name in self.shapes:
            names[self.dtypes.get(name, default)].append(name)
        return {dtype: self.only(same) for dtype, same in names.items()}

    def on_rank(self, rank: int) -> "Layout":
        """Return the layout with only this rank's shards."""
        shards = {name: tuple(shard for shard in held if shard.rank == rank) for name, held in self.shards.items()}
        return replace(self, shards=shards)

    def shard_of(self, name: str, rank: int) -> Shard:
        """Return the rank's first shard of a checkpoint tensor."""
        return next(shard for shard in self.shards[name] if shard.rank == rank)

    def check(self, rank: int, tensors: Mapping[str, torch.Tensor]) -> None:
        """Raise unless these are exactly the tensors that the layout gives this rank."""
        expected = self.local_shapes.get(rank, {})
        found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if difference := describe_difference(expected, found):
            raise LayoutError(f"rank {rank}'s tensors don't match their layout: {difference}")


def describe_difference(expected: Mapping[str, Shape], found: Mapping[str, Shape]) -> str:
    """Describe the first few tensors that are missing, unknown or of another shape. Return "" if there are none."""
    faults = [f"{name} is missing" for name in expected if name not in found]
    faults += [f"{name} is unknown" for name in found if name not in expected]
    faults += [
        f"{name} has shape {list(found[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]
    return "; ".join(faults[:3]) + (f"; and {len(faults) - 3} more" if len(faults) > 3 else "")


@dataclass(frozen=True)
class Weights:
    """One rank's tensors with their layout: the interface between the trainer and the samplers.

    The tensors are the live ones, by local name, and not copies.
    """

    layout: Layout
    rank: int
    tensors: Mapping[str, torch.Tensor]

    def __post_init__(self) -> None:
        self.layout.check(self.rank, self.tensors)

    @property
    def dtype(self) -> torch.dtype:
        """The first tensor's dtype, which is the run's: no model starts with a quantised tensor.

        A rank may hold no part of the optimizer state; then this is that state's float32.
        """
        return next((tensor.dtype for tensor in self.tensors.values()), torch.float32)
