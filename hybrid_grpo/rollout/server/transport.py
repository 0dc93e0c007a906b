"""How weights travel to a server: their order in buckets, and the broadcast over gloo."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from math import prod
from typing import Any, Protocol

import torch
import torch.distributed as dist

from hybrid_grpo.resharding.layout import Box, Layout, Shape, Shard
from hybrid_grpo.rollout.server.protocol import PATIENCE_SECONDS, TensorRows

SENDER = 0  # its rank among the trainer's, and on the channel


def into_buckets(shapes: Mapping[str, Shape], capacity: int) -> list[list[TensorRows]]:
    """Each holds at most `capacity` elements, or one row."""
    buckets: list[list[TensorRows]] = []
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


def shard_of(piece: TensorRows, shapes: Mapping[str, Shape]) -> Shard:
    name, first, rows = piece
    return Shard(SENDER, Box.whole(shapes[name]).along(0, first, rows), name, (0,) * len(shapes[name]))


def bucket_layout(pieces: Sequence[TensorRows], shapes: Mapping[str, Shape]) -> Layout:
    shards = {piece[0]: (shard_of(piece, shapes),) for piece in pieces}
    sizes = {name: shard.box.size for name, (shard,) in shards.items()}
    return Layout({name: shapes[name] for name in shards}, shards, {SENDER: sizes})


def elements(bucket: Layout) -> int:
    return sum(map(prod, bucket.local_shapes[SENDER].values()))


def views(bucket: Layout, flat: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    shapes = bucket.local_shapes[SENDER]
    parts = flat.split([prod(shape) for shape in shapes.values()])
    return ((name, part.view(shape)) for (name, shape), part in zip(shapes.items(), parts, strict=True))


# The group in which the trainer's main rank broadcasts to the server's workers.
#
# Its members find each other through the server's guarded routes. A TCPStore, vLLM's usual way, would listen on every
# interface with no key, and its values are unpickled.


class Channel(Protocol):
    def broadcast(self, flat: torch.Tensor) -> None:
        """Returns when it is done. Raises RuntimeError if a member is lost or silent."""

    def close(self) -> None: ...


class GlooChannel:
    def __init__(self, store: dist.Store, rank: int, size: int, address: str) -> None:
        """`address` is this machine's, on the way to the others. Relies on gloo's `_Options` to listen there alone."""
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = timedelta(seconds=PATIENCE_SECONDS)
        self._store = store  # the group doesn't keep a store's Python half alive
        self._group = gloo(store, rank, size, options)

    def broadcast(self, flat: torch.Tensor) -> None:
        self._group.broadcast(flat, SENDER).wait()

    def close(self) -> None:
        self._group = None
