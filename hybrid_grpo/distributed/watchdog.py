"""Ends a job in which no rank makes progress, and says which rank is stuck, and where.

A thread in each rank adds the rank's progress to a counter in torch's store, which needs no collective. When that
counter stands still, the ranks compare their stacks. The thread needs the GIL, so a sidecar watches it in turn.
"""

import faulthandler
import json
import os
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryFile
from typing import IO, Any

import torch
import torch.distributed as dist

from hybrid_grpo.distributed import progress, watchdog_process
from hybrid_grpo.distributed.background import start_sidecar
from hybrid_grpo.distributed.launch import exit_now
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import RankFailure, show_error

FRAMES = 20  # the innermost of each stack
IDLE_THREADS = {("threading.py", "wait"), ("thread.py", "_worker"), ("lifeline.py", "_watch")}


@dataclass(frozen=True)
class RankStatus:
    """Where one rank is."""

    place: str
    waits: bool  # for other ranks
    idle_seconds: float
    stacks: str

    @classmethod
    def of(cls, loop: threading.Thread, device_is_busy: bool) -> "RankStatus":
        """`loop` runs the training. An NCCL collective returns at once, and its wait shows as a busy device."""
        frames = sys._current_frames()
        others = [each for each in threading.enumerate() if each not in (loop, threading.current_thread())]
        stacks = {each: traceback.extract_stack(frames[each.ident]) for each in (loop, *others) if each.ident in frames}
        shown = (
            f"Thread {thread.name} (most recent call last):\n{''.join(traceback.format_list(stack[-FRAMES:]))}"
            for thread, stack in stacks.items()
            if thread is loop or (stack[-1].filename.rpartition("/")[2], stack[-1].name) not in IDLE_THREADS
        )
        waits = device_is_busy or _is_collective(stacks[loop][-1])
        return cls(progress.place(), waits, time.monotonic() - progress.latest(), "".join(shown))


def diagnose(standings: Sequence[RankStatus | None], minutes: float) -> tuple[int, str]:
    """The rank that is to speak, and its message. None stands for a rank that gave no answer."""
    known = {rank: standing for rank, standing in enumerate(standings) if standing}
    lead = f"No rank has made progress for {minutes:g} minutes, so the watchdog ends the job."
    if silent := [rank for rank in range(len(standings)) if rank not in known]:
        speaker = min(known)
        return (
            speaker,
            f"{lead} No answer from {_named(silent)}: check the node. Rank {speaker} is in {known[speaker].place}.",
        )
    # Where all wait, they have entered different collectives, and the odd one out is the likeliest cause.
    alike = Counter(standing.stacks for standing in known.values())
    rank = min(known, key=lambda rank: (known[rank].waits, alike[known[rank].stacks], -known[rank].idle_seconds))
    stuck = known.pop(rank)
    sentences = [lead, f"Rank {rank} is stuck in {stuck.place}."]
    if stuck.waits and known:
        sentences.append("Like all the others, it waits for a collective or a device: check the network and the GPUs.")
    else:
        kinds = (("Also stuck", False), ("Waiting for it", True))
        named = ((label, [other for other in known if known[other].waits == waits]) for label, waits in kinds)
        sentences += [f"{label}: {_named(ranks)}." for label, ranks in named if ranks]
    return rank, f"{' '.join(sentences)} If it was only slow, raise --watchdog_minutes.\n{stuck.stacks.rstrip()}"


def _is_collective(frame: traceback.FrameSummary) -> bool:
    """Megatron waits on its asynchronous collectives itself."""
    return "/torch/distributed/" in frame.filename or ("/megatron/" in frame.filename and ".wait()" in str(frame.line))


def _named(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


LONGEST_TICK = 10.0  # seconds


@contextmanager
def watched(world: World, minutes: float, log: Path) -> Iterator[None]:
    """All ranks enter together. With 0 minutes there is no watchdog."""
    if not minutes:
        yield
        return
    with TemporaryFile() as stacks:
        pid = os.getpid()
        sidecar = start_sidecar(watchdog_process, pid, world.rank, f"/proc/{pid}/fd/{stacks.fileno()}", log)
        faulthandler.register(watchdog_process.DUMP_SIGNAL, stacks)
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
            faulthandler.unregister(watchdog_process.DUMP_SIGNAL)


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
        mine = RankStatus.of(self._loop, device_is_busy=self._stream is not None and not self._stream.query())
        standings: list[RankStatus | None] = [None] * self._world.size
        standings[self._world.rank] = mine
        with suppress(RuntimeError):
            self._store.set(f"standing/{self._count}/{self._world.rank}", json.dumps(asdict(mine)))
        for _ in range(int(self._grace / self._tick)):
            if self._any_rank_advanced():
                return
            standings = [found or self._standing_of(rank) for rank, found in enumerate(standings)]
            if all(standings) or self.finished.wait(self._tick):
                break
        speaker, message = diagnose(standings, self._minutes)
        # The speaker's end takes the others with it, and every launcher names the rank that ended first.
        if self.finished.wait(0 if speaker == self._world.rank else self._grace):
            return
        watchdog_process.append_to_log(self._log, f"hybrid-grpo: error: {message}\n")
        exit_now(show_error(RankFailure(message)))

    def _standing_of(self, rank: int) -> RankStatus | None:
        with suppress(RuntimeError):
            if self._store.check([key := f"standing/{self._count}/{rank}"]):
                return RankStatus(**json.loads(self._store.get(key)))
        return None

    def _tell(self, line: str) -> None:
        with suppress(OSError, ValueError):  # the sentry is gone
            self._sentry.write(f"{line}\n".encode())
