"""Weights on the wire: rows of checkpoint tensors, end to end in buckets of bounded size."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import torch

from hybrid_grpo.resharding.layout import Box, Layout, Shape, Shard
from hybrid_grpo.rollout.server.protocol import Piece

SENDER = 0  # its rank among the trainer's, and on the channel


def into_buckets(shapes: Mapping[str, Shape], capacity: int) -> list[list[Piece]]:
    """Each holds at most `capacity` elements, or one row."""
    buckets: list[list[Piece]] = []
    room = 0
    for name, shape in shapes.items():
        first, width = 0, prod(shape[1:])
        while first < shape[0]:
            if room < width:
                buckets.append([])
                room = max(capacity, width)
            rows = min(shape[0] - first, room // width)
            buckets[-1].append((name, first, rows))
            first, room = first + rows, room - rows * width
    return buckets


def shard_of(piece: Piece, shapes: Mapping[str, Shape]) -> Shard:
    name, first, rows = piece
    return Shard(SENDER, Box.whole(shapes[name]).along(0, first, rows), name, (0,) * len(shapes[name]))


def bucket_layout(pieces: Sequence[Piece], shapes: Mapping[str, Shape]) -> Layout:
    shards = {piece[0]: (shard_of(piece, shapes),) for piece in pieces}
    sizes = {name: shard.box.size for name, (shard,) in shards.items()}
    return Layout({name: shapes[name] for name in shards}, shards, {SENDER: sizes})


def elements(bucket: Layout) -> int:
    return sum(map(prod, bucket.local_shapes[SENDER].values()))


def views(bucket: Layout, flat: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    shapes = bucket.local_shapes[SENDER]
    parts = flat.split([prod(shape) for shape in shapes.values()])
    return ((name, part.view(shape)) for (name, shape), part in zip(shapes.items(), parts, strict=True))
