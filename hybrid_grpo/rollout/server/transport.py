"""How weights travel to a server: their order in buckets, and the broadcast over gloo."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from math import prod
from typing import Any, Protocol

import torch
import torch.distributed as dist

from hybrid_grpo.resharding.layout import Box, Layout, Shape, Shard
from hybrid_grpo.rollout.server.protocol import TIMEOUT_SECONDS, TensorRows

SENDER = 0  # the sending rank, both among the trainer's ranks and in the channel


def split_into_buckets(shapes: Mapping[str, Shape], capacity: int) -> list[list[TensorRows]]:
    """Split the tensors by rows into buckets. Each holds at most `capacity` elements, or a single row."""
    buckets: list[list[TensorRows]] = []
    free = 0
    for name, shape in shapes.items():
        first, width = 0, prod(shape[1:])
        while first < shape[0]:
            if free < width:
                buckets.append([])
                free = max(capacity, width)
            rows = min(shape[0] - first, free // width)
            buckets[-1].append((name, first, rows))
            first, free = first + rows, free - rows * width
    return buckets


def _shard_of(piece: TensorRows, shapes: Mapping[str, Shape]) -> Shard:
    name, first, rows = piece
    return Shard(SENDER, Box.whole(shapes[name]).along(0, first, rows), name, (0,) * len(shapes[name]))


def bucket_layout(pieces: Sequence[TensorRows], shapes: Mapping[str, Shape]) -> Layout:
    """Return the layout in which the sender holds all of a bucket's rows."""
    shards = {piece[0]: (_shard_of(piece, shapes),) for piece in pieces}
    sizes = {name: shard.box.size for name, (shard,) in shards.items()}
    return Layout({name: shapes[name] for name in shards}, shards, {SENDER: sizes})


def bucket_numel(bucket: Layout) -> int:
    """Return the number of elements in a bucket."""
    return sum(map(prod, bucket.local_shapes[SENDER].values()))


def bucket_views(bucket: Layout, flat: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor's name and its view into the bucket's flat buffer."""
    shapes = bucket.local_shapes[SENDER]
    parts = flat.split([prod(shape) for shape in shapes.values()])
    return ((name, part.view(shape)) for (name, shape), part in zip(shapes.items(), parts, strict=True))


class Channel(Protocol):
    """The process group in which the trainer's main rank broadcasts to the server's workers.

    Its members rendezvous through the server's authenticated routes. vLLM's usual TCPStore would listen on every
    interface with no key, and its values are unpickled.
    """

    def broadcast(self, flat: torch.Tensor) -> None:
        """Broadcast from the sender, and block until done. Raises RuntimeError if a member is lost or times out."""

    def close(self) -> None: ...


class GlooChannel:
    def __init__(self, store: dist.Store, rank: int, size: int, address: str) -> None:
        """Join the group, listening only on `address`, the interface that reaches the others. Relies on `_Options`."""
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = timedelta(seconds=TIMEOUT_SECONDS)
        self._store = store  # the group doesn't keep a store's Python half alive
        self._group = gloo(store, rank, size, options)

    def broadcast(self, flat: torch.Tensor) -> None:
        self._group.broadcast(flat, SENDER).wait()

    def close(self) -> None:
        self._group = None
