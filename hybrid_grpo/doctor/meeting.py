"""The processes that the user or a launcher started, the ranks that each answers for, and where all of them meet."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from hybrid_grpo.runtime.errors import UserError, first_line
from hybrid_grpo.runtime.node import Node, rank_variables, started_by_launcher
from hybrid_grpo.runtime.world import gpu_count


@dataclass(frozen=True)
class Address:
    """Of the store. A lone process needs no socket for it."""

    file: Path | None
    timeout: timedelta

    def connect(self) -> dist.Store:
        if self.file:
            return dist.FileStore(str(self.file), -1)
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=self.timeout)


@dataclass
class Meeting:
    index: int
    count: int
    places: Mapping[int, Mapping[str, str]]  # for each of this process's ranks, torchrun's variables
    address: Address
    store: dist.Store
    _rounds: int = field(default=0, init=False)

    @classmethod
    def open(cls, scratch: Path, seconds: float, longest_check: float) -> "Meeting":
        """The processes have `seconds` to meet. Later, one may wait for another through a whole check."""
        if started_by_launcher():
            variables = dict(rank_variables())
            os.environ.update(variables)
            index, count = int(variables["RANK"]), int(variables["WORLD_SIZE"])
            places = {index: variables}
        else:
            ranks = os.environ.get("NPROC_PER_NODE") or str(gpu_count() or 1)
            node = Node.from_environment({**os.environ, "NPROC_PER_NODE": ranks})
            index, count, first = node.index, node.count, node.index * node.ranks
            sizes = {"WORLD_SIZE": str(node.world_size), "LOCAL_WORLD_SIZE": str(node.ranks)}
            places = {first + i: {"RANK": str(first + i), "LOCAL_RANK": str(i), **sizes} for i in range(node.ranks)}
        address = Address(scratch / "store" if count == 1 else None, timedelta(seconds=seconds))
        if address.file:
            return cls(index, count, places, address, address.connect())
        try:
            store, _, _ = next(dist.rendezvous("env://", index, count, timeout=address.timeout))
        except (dist.DistError, ValueError) as error:
            raise UserError(
                f"The {count} processes did not meet ({first_line(error)}). Start all of them, and check that each "
                "can reach MASTER_PORT on MASTER_ADDR, and that nothing else uses that port."
            ) from error
        store.set_timeout(timedelta(seconds=2 * longest_check))
        return cls(index, count, places, address, store)

    def gather[T](self, value: T) -> list[T]:
        """Every process's value. All call this together."""
        self._rounds += 1
        self.store.set(f"{self._rounds}/{self.index}", pickle.dumps(value))  # type: ignore[arg-type]
        return [pickle.loads(self.store.get(f"{self._rounds}/{index}")) for index in range(self.count)]

    def raise_alarm(self) -> None:
        """Until the next gather."""
        self.store.set(f"{self._rounds}/alarm", "")

    @property
    def is_alarmed(self) -> bool:
        return self.store.check([f"{self._rounds}/alarm"])

    def leave(self) -> None:
        """Nobody leaves before the first process has printed, and it, which may hold the store, leaves last."""
        self.gather(None)
        self.store.set(f"left/{self.index}", "")
        if self.index == 0:
            self.store.wait([f"left/{index}" for index in range(self.count)])
