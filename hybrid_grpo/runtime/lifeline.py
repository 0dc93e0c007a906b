"""Tells a rank when another has died, on any node, even while it waits in NCCL or samples for minutes."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from hybrid_grpo.runtime.world import COLLECTIVE_TIMEOUT, FOR_EVER, PATIENT, World


class Lifeline:
    """Rank 0 waits for a goodbye from each rank, and each from rank 0. A death closes the connection instead."""

    def __init__(self, world: World, lost: Callable[[int], object]) -> None:
        """All ranks call this together. `lost(rank)` is called on another thread, and should end the process."""
        # Used through its own methods, which still work after vLLM's shutdown has unregistered every group.
        self._group: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT, group_desc=PATIENT)
        self._peers = range(1, world.size) if world.is_main else range(1)
        self._is_hub = world.is_main
        self._watchers = [threading.Thread(target=self._watch, args=(peer, lost), daemon=True) for peer in self._peers]
        for watcher in self._watchers:
            watcher.start()

    def release(self) -> None:
        """Returns once every rank has called it. From then on, any may end."""
        if self._is_hub:
            self._await_goodbyes()
        for peer in self._peers:
            with suppress(RuntimeError):  # the peer is gone: either it had our goodbye, or its watcher says so
                self._group.send([torch.zeros(1, device="cpu")], peer, 0).wait(FOR_EVER)
        self._await_goodbyes()

    def _await_goodbyes(self) -> None:
        for watcher in self._watchers:
            watcher.join()

    def _watch(self, peer: int, lost: Callable[[int], object]) -> None:
        try:
            self._group.recv([torch.zeros(1, device="cpu")], peer, 0).wait(FOR_EVER)
        except RuntimeError:
            lost(peer)
