"""The group in which the trainer's main rank broadcasts to the server's workers.

Its members find each other through the server's guarded routes. A TCPStore, vLLM's usual way, would listen on every
interface with no key, and its values are unpickled.
"""

from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from hybrid_grpo.rollout.server.buckets import SENDER
from hybrid_grpo.rollout.server.protocol import PATIENCE_SECONDS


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
