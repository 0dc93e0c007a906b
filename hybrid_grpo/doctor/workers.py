"""Runs the doctor's checks on ranks in child processes. After a crash or a hang, the next check gets new ranks."""

import os
import pickle
import signal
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
from hybrid_grpo.distributed.launch import rank_process_context
from hybrid_grpo.distributed.node import Node, rank_variables, started_by_launcher
from hybrid_grpo.distributed.rank import Rank
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.doctor.checks import CheckContext, CheckResult, load_check, time_limit
from hybrid_grpo.errors import UserError, first_line
from hybrid_grpo.parallel.extensions import keep_float32_exact

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class StoreAddress:
    """Where the store is: in a file if there is one doctor process, and otherwise at MASTER_ADDR."""

    file: Path | None
    timeout: timedelta

    def connect(self) -> dist.Store:
        if self.file:
            return dist.FileStore(str(self.file), -1)
        return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=self.timeout)

    def connect_with_prefix(self, prefix: str) -> dist.Store:
        return dist.PrefixStore(prefix, self.connect())


@dataclass
class Rendezvous:
    """Connects the doctor processes: one per node, or one per rank under torchrun or srun.

    They exchange results through a store, since process groups are among the things being checked and may hang.
    """

    index: int
    count: int
    ranks: Mapping[int, Mapping[str, str]]  # torchrun's variables for each rank that this process starts
    address: StoreAddress
    store: dist.Store
    _rounds: int = field(default=0, init=False)

    @classmethod
    def open(cls, scratch: Path, seconds: float, longest_check: float) -> "Rendezvous":
        """Wait up to `seconds` for all doctor processes. Later waits may last as long as the longest check."""
        if started_by_launcher():
            variables = dict(rank_variables())
            os.environ.update(variables)
            index, count = int(variables["RANK"]), int(variables["WORLD_SIZE"])
            ranks = {index: variables}
        else:
            per_node = os.environ.get("NPROC_PER_NODE") or str(gpu_count() or 1)
            node = Node.from_environment({**os.environ, "NPROC_PER_NODE": per_node})
            index, count = node.index, node.count
            ranks = {node.global_rank(local): node.rank_variables(local) for local in range(node.ranks)}
        address = StoreAddress(scratch / "store" if count == 1 else None, timedelta(seconds=seconds))
        if address.file:
            return cls(index, count, ranks, address, address.connect())
        try:
            store, _, _ = next(dist.rendezvous("env://", index, count, timeout=address.timeout))
        except (dist.DistError, ValueError) as error:
            raise UserError(
                f"The {count} processes did not meet ({first_line(error)}). Start all of them, and check that each "
                "can reach MASTER_PORT on MASTER_ADDR, and that nothing else uses that port."
            ) from error
        store.set_timeout(timedelta(seconds=2 * longest_check))
        return cls(index, count, ranks, address, store)

    def gather[T](self, value: T) -> list[T]:
        """Return every process's value. All processes call this together."""
        self._rounds += 1
        self.store.set(f"{self._rounds}/{self.index}", pickle.dumps(value))  # type: ignore[arg-type]
        return [pickle.loads(self.store.get(f"{self._rounds}/{index}")) for index in range(self.count)]

    def abort_check(self) -> None:
        """Tell all processes to stop waiting for the current check. The next `gather` clears this."""
        self.store.set(f"{self._rounds}/aborted", "")

    @property
    def is_aborted(self) -> bool:
        return self.store.check([f"{self._rounds}/aborted"])

    def leave(self) -> None:
        """Wait until the first process has printed. That process may hold the store, so it leaves last."""
        self.gather(None)
        self.store.set(f"left/{self.index}", "")
        if self.index == 0:
            self.store.wait([f"left/{index}" for index in range(self.count)])


@dataclass(frozen=True)
class Report:
    """The results of one check on the ranks of one doctor process."""

    results: dict[int, list[CheckResult]]  # by rank
    is_complete: bool  # if not, ranks may be stuck in a collective that others have left


@dataclass(frozen=True)
class _CheckEnded:
    problem: str | None = None


class CheckWorkers:
    """The ranks of one doctor process."""

    def __init__(self, rendezvous: Rendezvous, name: str, settings: DoctorSettings, folder: Path, logs: Path) -> None:
        """Start the ranks. `name` must be equal in all doctor processes, and differ from that of earlier workers."""
        context = rank_process_context()
        self._rendezvous, self._settings = rendezvous, settings
        self._ranks: dict[Any, tuple[int, Any]] = {}  # each pipe's rank and process
        for number, variables in rendezvous.ranks.items():
            rank = Rank(variables, partial(rendezvous.address.connect_with_prefix, name), parent=os.getpid())
            ours, theirs = context.Pipe()
            args = rank, theirs, CheckContext(settings, folder, rank.join), logs / f"rank-{number}.log"
            process = context.Process(target=_worker_main, args=args)
            process.start()
            theirs.close()
            self._ranks[ours] = number, process

    def run(self, check: str) -> Report:
        """Run a check on every rank, until all finish, any rank of the job fails, or the time limit passes."""
        results: dict[int, list[CheckResult]] = {rank: [] for rank, _ in self._ranks.values()}
        seconds = time_limit(check, self._settings)
        busy, deadline = list(self._ranks), time.monotonic() + seconds
        timeout = _CheckEnded(f"no end after {seconds:g} s (--check_timeout)")
        for pipe in busy:
            with suppress(OSError):  # a dead rank is reported below
                pipe.send(check)
        while busy and not self._rendezvous.is_aborted:
            timed_out = time.monotonic() > deadline
            for pipe in list(busy) if timed_out else wait(busy, POLL_SECONDS):
                rank, _ = self._ranks[pipe]
                message = timeout if timed_out else self._read(pipe)
                if isinstance(message, CheckResult):
                    results[rank].append(message)
                    continue
                busy.remove(pipe)
                if message.problem:
                    results[rank].append(CheckResult(message.problem, "FAILED"))
                    self._rendezvous.abort_check()
        return Report(results, not self._rendezvous.is_aborted)

    def close(self) -> None:
        for _, process in self._ranks.values():
            process.kill()
            process.join()

    def _read(self, pipe: Any) -> CheckResult | _CheckEnded:
        """Return a rank's next message, or how the rank died."""
        try:
            return pipe.recv()
        except (EOFError, OSError):
            _, process = self._ranks[pipe]
            process.join()
            status = process.exitcode
            return _CheckEnded(
                f"killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            )


def _worker_main(rank: Rank, pipe: Connection, context: CheckContext, log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    keep_float32_exact()
    rank.run(lambda _: _serve_checks(pipe, context))


def _serve_checks(pipe: Connection, context: CheckContext) -> None:
    """Run each check whose name arrives on the pipe, and send back its results."""
    while True:
        try:
            for result in load_check(pipe.recv())(context):
                pipe.send(result)
            pipe.send(_CheckEnded())
        except Exception as error:  # keep running: if this rank exited, the others' errors would hide the cause
            traceback.print_exc()
            problem = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"
            pipe.send(_CheckEnded(problem))
