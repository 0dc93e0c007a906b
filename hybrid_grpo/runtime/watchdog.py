"""Ends a job in which no rank makes progress, and says which rank is stuck, and where.

A thread in each rank adds the rank's progress to a counter in torch's store, which needs no collective. When that
counter stands still, the ranks compare their stacks. The thread needs the GIL, so a sidecar watches it in turn.
"""

import faulthandler
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryFile
from typing import IO, Any

import torch
import torch.distributed as dist

from hybrid_grpo.runtime import progress, sentry
from hybrid_grpo.runtime.errors import RankFailure, show_error
from hybrid_grpo.runtime.rank_process import exit_now
from hybrid_grpo.runtime.sidecar import start_sidecar
from hybrid_grpo.runtime.stall import Standing, verdict
from hybrid_grpo.runtime.world import World

LONGEST_TICK = 10.0  # seconds


@contextmanager
def watched(world: World, minutes: float, log: Path) -> Iterator[None]:
    """All ranks enter together. With 0 minutes there is no watchdog."""
    if not minutes:
        yield
        return
    with TemporaryFile() as stacks:
        pid = os.getpid()
        sidecar = start_sidecar(sentry, pid, world.rank, f"/proc/{pid}/fd/{stacks.fileno()}", log)
        faulthandler.register(sentry.DUMP_SIGNAL, stacks)
        try:
            assert sidecar.stdin
            watchdog = _Watchdog(world, minutes, log, sidecar.stdin)
            watchdog.start()
            try:
                with progress.following(watchdog.note_place):
                    yield
            finally:
                watchdog.finished.set()
                watchdog.join(LONGEST_TICK)
        finally:
            with sidecar:
                sidecar.kill()
            faulthandler.unregister(sentry.DUMP_SIGNAL)


class _Watchdog(threading.Thread):
    def __init__(self, world: World, minutes: float, log: Path, sentry_input: IO[bytes]) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._world, self._minutes, self._log, self._sentry = world, minutes, log, sentry_input
        self._patience, self._tick = 60 * minutes, min(60 * minutes / 20, LONGEST_TICK)
        self._grace = 10 * self._tick + 5  # in which a rank answers, or its sentry has spoken
        # Relies on torch's private way to its store. A clone, since the loop may block the original's connection.
        store = dist.distributed_c10d._get_default_store().clone()
        self._store = dist.PrefixStore(f"watchdog-{world.gather(token_hex(4))[0]}", store)
        self._loop = threading.current_thread()
        self._stream: Any = None  # the loop's, on a GPU
        self._reported, self._count = progress.latest(), 0
        self.finished = threading.Event()

    def note_place(self, place: str) -> None:
        self._tell(f"place {place}")
        if self._world.device.type == "cuda":
            self._stream = torch.cuda.current_stream(self._world.device)

    def run(self) -> None:
        idle = 0.0
        while True:
            allowed = max(self._patience - idle, 3 * self._tick)
            self._tell(f"within {allowed}")
            wall, cpu = time.monotonic(), time.process_time()
            if self.finished.wait(self._tick):
                return
            # A long tick counts if the GIL was busy, and not if the job was suspended.
            idle += max(self._tick, min(time.monotonic() - wall, time.process_time() - cpu))
            self._tell(f"within {allowed + self._grace / 2}")  # a frozen rank 0 blocks the store, and is named first
            if self._any_rank_advanced():
                idle = 0.0
            elif idle >= self._patience:
                self._end_unless_advancing()
                idle = 0.0

    def _any_rank_advanced(self) -> bool:
        reported, self._reported = self._reported, progress.latest()
        advanced, count = self._reported != reported, self._count
        with suppress(RuntimeError):  # the store has gone with rank 0, which the lifeline tells
            self._count = self._store.add("progress", int(advanced))
        return advanced or self._count != count

    def _end_unless_advancing(self) -> None:
        self._tell(f"within {4 * self._grace}")
        mine = Standing.of(self._loop, device_is_busy=self._stream is not None and not self._stream.query())
        standings: list[Standing | None] = [None] * self._world.size
        standings[self._world.rank] = mine
        with suppress(RuntimeError):
            self._store.set(f"standing/{self._count}/{self._world.rank}", json.dumps(asdict(mine)))
        for _ in range(int(self._grace / self._tick)):
            if self._any_rank_advanced():
                return
            standings = [found or self._standing_of(rank) for rank, found in enumerate(standings)]
            if all(standings) or self.finished.wait(self._tick):
                break
        speaker, message = verdict(standings, self._minutes)
        # The speaker's end takes the others with it, and every launcher names the rank that ended first.
        if self.finished.wait(0 if speaker == self._world.rank else self._grace):
            return
        sentry.append_to_log(self._log, f"hybrid-grpo: error: {message}\n")
        exit_now(show_error(RankFailure(message)))

    def _standing_of(self, rank: int) -> Standing | None:
        with suppress(RuntimeError):
            if self._store.check([key := f"standing/{self._count}/{rank}"]):
                return Standing(**json.loads(self._store.get(key)))
        return None

    def _tell(self, line: str) -> None:
        with suppress(OSError, ValueError):  # the sentry is gone
            self._sentry.write(f"{line}\n".encode())
