"""The ranks, as child processes: a check that crashes or hangs costs them, and the next check gets new ones."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hybrid_grpo.config.commands import DoctorSettings
from hybrid_grpo.distributed.environment import prepare_rank
from hybrid_grpo.distributed.launch import ranks_are_forked
from hybrid_grpo.distributed.node import Node, rank_variables, started_by_launcher
from hybrid_grpo.distributed.world import COLLECTIVE_TIMEOUT, World, gpu_count
from hybrid_grpo.doctor.checks import CheckContext, CheckResult, function_of, time_limit
from hybrid_grpo.errors import UserError, first_line
from hybrid_grpo.parallel.extensions import keep_float32_exact


@dataclass(frozen=True)
class StoreAddress:
    """Of the store. A lone process needs no socket for it."""

    file: Path | None
    timeout: timedelta

    def connect(self) -> dist.Store:
        if self.file:
            return dist.FileStore(str(self.file), -1)
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=self.timeout)


@dataclass
class Rendezvous:
    index: int
    count: int
    places: Mapping[int, Mapping[str, str]]  # for each of this process's ranks, torchrun's variables
    address: StoreAddress
    store: dist.Store
    _rounds: int = field(default=0, init=False)

    @classmethod
    def open(cls, scratch: Path, seconds: float, longest_check: float) -> "Rendezvous":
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
        address = StoreAddress(scratch / "store" if count == 1 else None, timedelta(seconds=seconds))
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


POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Report:
    findings: dict[int, list[CheckResult]]  # by rank
    is_whole: bool  # else ranks may be stuck in a collective that others have left


@dataclass(frozen=True)
class _End:
    problem: str | None = None


class CheckWorkers:
    def __init__(self, meeting: Rendezvous, name: str, settings: DoctorSettings, folder: Path, logs: Path) -> None:
        """`name` is the same in all processes, and that of no earlier crew."""
        context: Any = multiprocessing.get_context("fork" if ranks_are_forked() else "spawn")
        self._meeting, self._settings = meeting, settings
        self._ranks: dict[Any, tuple[int, Any]] = {}  # by pipe
        visit = CheckContext(settings, folder, partial(_join, meeting.address, name))
        for rank, variables in meeting.places.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, variables, visit, logs / f"rank-{rank}.log"))
            process.start()
            theirs.close()
            self._ranks[ours] = rank, process

    def run(self, check: str) -> Report:
        findings: dict[int, list[CheckResult]] = {rank: [] for rank, _ in self._ranks.values()}
        seconds = time_limit(check, self._settings)
        busy, deadline = list(self._ranks), time.monotonic() + seconds
        for pipe in busy:
            with suppress(OSError):  # a dead rank shows below
                pipe.send(check)
        while busy and not self._meeting.is_alarmed:
            is_second_chunk = time.monotonic() > deadline
            for pipe in list(busy) if is_second_chunk else wait(busy, POLL_SECONDS):
                rank, _ = self._ranks[pipe]
                message = _End(f"no end after {seconds:g} s (--check_timeout)") if is_second_chunk else self._read(pipe)
                if isinstance(message, CheckResult):
                    findings[rank].append(message)
                    continue
                busy.remove(pipe)
                if message.problem:
                    findings[rank].append(CheckResult(message.problem, "FAILED"))
                    self._meeting.raise_alarm()
        return Report(findings, not self._meeting.is_alarmed)

    def close(self) -> None:
        for _, process in self._ranks.values():
            process.kill()
            process.join()

    def _read(self, pipe: Any) -> CheckResult | _End:
        try:
            return pipe.recv()
        except (EOFError, OSError):
            _, process = self._ranks[pipe]
            process.join()
            status = process.exitcode
            return _End(f"killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}")


def _serve(pipe: Connection, variables: Mapping[str, str], visit: CheckContext, log: Path) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(variables)
    keep_float32_exact()
    prepare_rank()
    while True:
        try:
            for finding in function_of(pipe.recv())(visit):
                pipe.send(finding)
            pipe.send(_End())
        except Exception as error:  # this rank stays, so that the others don't fail on its absence and hide the cause
            traceback.print_exc()
            pipe.send(
                _End(str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}")
            )


def _join(address: StoreAddress, name: str) -> World:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store, backend = dist.PrefixStore(name, address.connect()), "nccl" if gpu_count() else "gloo"
    dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT, world_size=size, rank=rank, store=store)
    return World.join()


def _end_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)
