"""The ranks, as child processes: a check that crashes or hangs costs them, and the next check gets new ones."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hybrid_grpo.config.doctor import DoctorSettings
from hybrid_grpo.doctor.checks import function_of, time_limit
from hybrid_grpo.doctor.meeting import Address, Meeting
from hybrid_grpo.doctor.records import Finding, Visit
from hybrid_grpo.runtime.environment import prepare_rank
from hybrid_grpo.runtime.errors import UserError, first_line
from hybrid_grpo.runtime.extensions import keep_float32_exact
from hybrid_grpo.runtime.ranks import ranks_are_forked
from hybrid_grpo.runtime.world import COLLECTIVE_TIMEOUT, World, gpu_count

POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Report:
    findings: dict[int, list[Finding]]  # by rank
    is_whole: bool  # else ranks may be stuck in a collective that others have left


@dataclass(frozen=True)
class _End:
    problem: str | None = None


class Crew:
    def __init__(self, meeting: Meeting, name: str, settings: DoctorSettings, folder: Path, logs: Path) -> None:
        """`name` is the same in all processes, and that of no earlier crew."""
        context: Any = multiprocessing.get_context("fork" if ranks_are_forked() else "spawn")
        self._meeting, self._settings = meeting, settings
        self._ranks: dict[Any, tuple[int, Any]] = {}  # by pipe
        visit = Visit(settings, folder, partial(_join, meeting.address, name))
        for rank, variables in meeting.places.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, variables, visit, logs / f"rank-{rank}.log"))
            process.start()
            theirs.close()
            self._ranks[ours] = rank, process

    def run(self, check: str) -> Report:
        findings: dict[int, list[Finding]] = {rank: [] for rank, _ in self._ranks.values()}
        seconds = time_limit(check, self._settings)
        busy, deadline = list(self._ranks), time.monotonic() + seconds
        for pipe in busy:
            with suppress(OSError):  # a dead rank shows below
                pipe.send(check)
        while busy and not self._meeting.is_alarmed:
            is_late = time.monotonic() > deadline
            for pipe in list(busy) if is_late else wait(busy, POLL_SECONDS):
                rank, _ = self._ranks[pipe]
                message = _End(f"no end after {seconds:g} s (--check_timeout)") if is_late else self._read(pipe)
                if isinstance(message, Finding):
                    findings[rank].append(message)
                    continue
                busy.remove(pipe)
                if message.problem:
                    findings[rank].append(Finding(message.problem, "FAILED"))
                    self._meeting.raise_alarm()
        return Report(findings, not self._meeting.is_alarmed)

    def close(self) -> None:
        for _, process in self._ranks.values():
            process.kill()
            process.join()

    def _read(self, pipe: Any) -> Finding | _End:
        try:
            return pipe.recv()
        except (EOFError, OSError):
            _, process = self._ranks[pipe]
            process.join()
            status = process.exitcode
            return _End(f"killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}")


def _serve(pipe: Connection, variables: Mapping[str, str], visit: Visit, log: Path) -> None:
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


def _join(address: Address, name: str) -> World:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store, backend = dist.PrefixStore(name, address.connect()), "nccl" if gpu_count() else "gloo"
    dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT, world_size=size, rank=rank, store=store)
    return World.join()


def _end_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)
