"""Writes a checkpoint on a thread of each rank, while the training goes on."""

import socket
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import Any

import psutil
import torch
import torch.distributed as dist

from hybrid_grpo.config.settings import HealthSettings
from hybrid_grpo.distributed.background import in_background
from hybrid_grpo.distributed.world import FOR_EVER, World
from hybrid_grpo.errors import CollectiveError
from hybrid_grpo.planning.hardware import node_memory

LEAST_BYTES = 128 * 2**20  # a smaller checkpoint takes about a second at most, and so is written at once
SHARE_OF_FREE_RAM = 0.5  # the rest is for the steps that run meanwhile


class BackgroundWriter:
    """Runs one write at a time. All ranks make the same calls."""

    def __init__(self, world: World, health: HealthSettings) -> None:
        self._world, self._health = world, health
        self._write: Future[None] | None = None

    def takes(self, own_bytes: int) -> bool:
        """Return whether a checkpoint is worth a copy in RAM, of `own_bytes` on this rank, and every node has room."""
        host = socket.gethostname()
        ranks = self._world.gather((host, own_bytes, psutil.Process().memory_info().rss))
        if sum(size for _, size, _ in ranks) < LEAST_BYTES:
            return False
        needed = sum(size for name, size, _ in ranks if name == host)
        in_use = sum(resident for name, _, resident in ranks if name == host)
        free = min(psutil.virtual_memory().available, node_memory() - in_use)  # the first ignores a job's limit
        return all(self._world.gather(needed <= SHARE_OF_FREE_RAM * max(free, 0)))

    def start(self, write: Callable[[World], None]) -> None:
        """Call `write` on a thread, with a world whose exchanges don't mix with those of the training."""
        assert self._write is None, "wait() comes first"
        world = self._own_world
        self._write = in_background(lambda: write(world))

    def is_busy(self) -> bool:
        """Return whether any rank is still writing. Raise an error that ended the write on this rank alone."""
        if self._write is None:
            return False
        if self._write.done() and not isinstance(self._write.exception(), CollectiveError | None):
            self.wait()  # the other ranks' threads would wait for this one until the next save
        return not all(self._world.gather(self._write.done()))

    def wait(self) -> None:
        """Wait for the write, if there is one, and raise its error. The other ranks need not call this at once."""
        if self._write is not None:
            write, self._write = self._write, None
            write.result()

    @cached_property
    def _own_world(self) -> World:
        timeout = FOR_EVER if self._health.watchdog_minutes else timedelta(seconds=self._health.ddp_timeout)
        control: Any = dist.new_group(backend="gloo", timeout=timeout)
        return replace(self._world, device=torch.device("cpu"), control=control)
