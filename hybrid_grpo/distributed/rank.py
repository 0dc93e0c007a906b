"""The entry point of every rank, whoever started its process.

`Rank.run` sets torchrun's variables, prepares the environment, runs the work and reports a failure. Subclasses in
launch.py say how a failure reaches the user, which is all that depends on the launcher.
"""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn, Self

import torch
import torch.distributed as dist

from hybrid_grpo.distributed.background import exit_with_parent
from hybrid_grpo.distributed.environment import prepare_rank
from hybrid_grpo.distributed.world import COLLECTIVE_TIMEOUT, FOR_EVER, NO_TIMEOUT, World


class Rank:
    """This process as one rank of a job. The base class lets errors reach the caller of `run`.

    `variables` are those of torchrun's variables that are not set yet. `rendezvous` is torch's `init_method`, or a
    function that connects to a store. If `parent` is a process id, the rank exits when that process does.
    """

    def __init__(
        self,
        variables: Mapping[str, str],
        rendezvous: str | Callable[[], dist.Store] = "env://",
        parent: int | None = None,
    ) -> None:
        self._variables, self._rendezvous, self._parent = variables, rendezvous, parent
        self._world: World | None = None
        self._peers: PeerMonitor | None = None

    def run(self, work: Callable[[Self], object]) -> None:
        """Set up this process and call `work(self)`, which calls `join` when it needs the other ranks."""
        os.environ.update(self._variables)
        if self._parent is not None:
            exit_with_parent(self._parent)
        try:
            prepare_rank()
            work(self)
            if self._peers:
                self._peers.release()
            if self._world:
                self._world.leave()
        except BaseException as error:
            self._report(error)
            raise

    def join(self, on_lost_rank: Callable[[int], object] | None = None) -> World:
        """Create the process groups. With `on_lost_rank`, also start a PeerMonitor. All ranks call this together."""
        self._world = World.join(self._rendezvous if isinstance(self._rendezvous, str) else self._rendezvous())
        if on_lost_rank:
            self._peers = PeerMonitor(self._world, on_lost_rank)
        return self._world

    def _report(self, error: BaseException) -> None:
        """Report the error that ends this rank. If this method returns, the error is raised again."""


class PeerMonitor:
    """Detects that another rank has died, where no common launcher would.

    Rank 0 waits for a goodbye message from every rank, and every rank waits for rank 0's. When a rank dies, its
    connection closes and the wait fails.
    """

    def __init__(self, world: World, on_lost_rank: Callable[[int], object]) -> None:
        """All ranks call this together. `on_lost_rank(rank)` runs on another thread, and should end the process."""
        # Used through its own methods, which still work after vLLM's shutdown has unregistered every group.
        self._group: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT, group_desc=NO_TIMEOUT)
        self._peers = range(1, world.size) if world.is_main else range(1)
        self._is_main, self._on_lost_rank = world.is_main, on_lost_rank
        self._watchers = [threading.Thread(target=self._watch, args=(peer,), daemon=True) for peer in self._peers]
        for watcher in self._watchers:
            watcher.start()

    def release(self) -> None:
        """Wait until every rank has called this method. After that, any rank may exit."""
        if self._is_main:
            self._await_goodbyes()
        for peer in self._peers:
            with suppress(RuntimeError):  # the peer exited after our goodbye, or else its watcher reports the loss
                self._group.send([torch.zeros(1, device="cpu")], peer, 0).wait(FOR_EVER)
        self._await_goodbyes()

    def _await_goodbyes(self) -> None:
        for watcher in self._watchers:
            watcher.join()

    def _watch(self, peer: int) -> None:
        try:
            self._group.recv([torch.zeros(1, device="cpu")], peer, 0).wait(FOR_EVER)
        except RuntimeError:
            self._on_lost_rank(peer)


def exit_now(status: int) -> NoReturn:
    """Exit without Python's clean-up, which can wait forever on a collective that other ranks have left."""
    with suppress(OSError):  # the reader of the output may be gone
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
