"""Ends a job in which no rank makes progress, and says which rank is stuck, and where.

A thread in each rank adds the rank's progress to a counter in torch's store, which needs no collective. When the
counter stops, the ranks compare their stacks. If they are sampling or scoring, they are first
asked to save. The thread needs the GIL, so watchdog_process.py watches the thread.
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
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryFile
from typing import IO, Any

import torch
import torch.distributed as dist

from hybrid_grpo.distributed import progress, stop, watchdog_process
from hybrid_grpo.distributed.background import start_helper
from hybrid_grpo.distributed.rank import exit_now
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import RankFailure, show_error

LONGEST_TICK = 10.0  # seconds
FRAMES = 20  # how many of a stack's innermost frames are shown
# The file and function in which a thread waits when it has nothing to do. Reports omit such threads.
IDLE_THREADS = {("threading.py", "wait"), ("thread.py", "_worker"), ("rank.py", "_watch")}


@contextmanager
def watched(world: World, minutes: float, log: Path) -> Iterator[None]:
    """Follow stop requests and run the watchdog during the block. All ranks enter together.

    With 0 minutes there is no watchdog.
    """
    with (
        stop.following_requests(_own_store(world), world.is_main),
        _running_watchdog(world, minutes, log) if minutes else nullcontext(),
    ):
        yield


def _own_store(world: World) -> dist.Store:
    """Return a new connection to torch's store, with keys of its own. All ranks call this together.

    Relies on torch's private way to its store. A clone, since the training loop may block the original's connection.
    """
    return dist.PrefixStore(world.gather(token_hex(4))[0], dist.distributed_c10d._get_default_store().clone())


@contextmanager
def _running_watchdog(world: World, minutes: float, log: Path) -> Iterator[None]:
    with TemporaryFile() as stacks:
        pid = os.getpid()
        helper = start_helper(watchdog_process.watch_rank, pid, world.rank, f"/proc/{pid}/fd/{stacks.fileno()}", log)
        faulthandler.register(watchdog_process.DUMP_SIGNAL, stacks)
        try:
            assert helper.stdin
            watchdog = _Watchdog(world, minutes, log, helper.stdin)
            watchdog.start()
            try:
                with progress.following(watchdog.record_place):
                    yield
            finally:
                watchdog.finished.set()
                watchdog.join(LONGEST_TICK)
        finally:
            with helper:
                helper.kill()
            faulthandler.unregister(watchdog_process.DUMP_SIGNAL)


@dataclass(frozen=True)
class RankStatus:
    """What one rank is doing when the watchdog's time runs out."""

    place: str
    waits: bool  # for other ranks
    idle_seconds: float
    stacks: str
    can_abandon: bool = False  # it samples or scores, so the last step's weights are intact

    @classmethod
    def of(cls, loop: threading.Thread, device_is_busy: bool) -> "RankStatus":
        """Capture this rank's status. `loop` is the thread that trains.

        An NCCL collective returns at once, so a wait for other ranks shows only as a busy device.
        """
        frames = sys._current_frames()
        others = [each for each in threading.enumerate() if each not in (loop, threading.current_thread())]
        stacks = {each: traceback.extract_stack(frames[each.ident]) for each in (loop, *others) if each.ident in frames}
        shown = (
            f"Thread {thread.name} (most recent call last):\n{''.join(traceback.format_list(stack[-FRAMES:]))}"
            for thread, stack in stacks.items()
            if thread is loop or (stack[-1].filename.rpartition("/")[2], stack[-1].name) not in IDLE_THREADS
        )
        waits = device_is_busy or _is_collective(stacks[loop][-1])
        return cls(progress.place(), waits, time.monotonic() - progress.latest(), "".join(shown), stop.can_abandon())


def diagnose(statuses: Sequence[RankStatus | None], minutes: float) -> tuple[int, str]:
    """Return the rank that should report the hang, and its message. A status is None if that rank gave no answer."""
    known = {rank: status for rank, status in enumerate(statuses) if status}
    lead = f"No rank has made progress for {minutes:g} minutes, so the watchdog ends the job."
    if silent := [rank for rank in range(len(statuses)) if rank not in known]:
        reporter = min(known)
        advice = (
            f"No answer from {_format_ranks(silent)}: check the node. Rank {reporter} is in {known[reporter].place}."
        )
        return reporter, f"{lead} {advice}"
    # If all ranks wait, they are in different collectives, and the rank with the rarest stack is the likely cause.
    stack_counts = Counter(status.stacks for status in known.values())
    rank = min(known, key=lambda rank: (known[rank].waits, stack_counts[known[rank].stacks], -known[rank].idle_seconds))
    stuck = known.pop(rank)
    sentences = [lead, f"Rank {rank} is stuck in {stuck.place}."]
    if stuck.waits and known:
        sentences.append("Like all the others, it waits for a collective or a device: check the network and the GPUs.")
    else:
        for label, waits in (("Also stuck", False), ("Waiting for it", True)):
            if ranks := [other for other in known if known[other].waits == waits]:
                sentences.append(f"{label}: {_format_ranks(ranks)}.")
    return rank, f"{' '.join(sentences)} If it was only slow, raise --watchdog_minutes.\n{stuck.stacks.rstrip()}"


def _is_collective(frame: traceback.FrameSummary) -> bool:
    """Return whether the frame waits in a collective. Megatron waits on its asynchronous collectives itself."""
    return "/torch/distributed/" in frame.filename or ("/megatron/" in frame.filename and ".wait()" in str(frame.line))


def _format_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks[:8]))}{more}"


class _Watchdog(threading.Thread):
    def __init__(self, world: World, minutes: float, log: Path, helper_input: IO[bytes]) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._world, self._minutes, self._log, self._helper_input = world, minutes, log, helper_input
        self._timeout, self._tick = 60 * minutes, min(60 * minutes / 20, LONGEST_TICK)
        self._grace = 10 * self._tick + 5  # time for a rank to answer, or for its helper process to report
        self._store = _own_store(world)
        self._loop = threading.current_thread()
        self._stream: Any = None  # the training loop's CUDA stream
        self._reported, self._count = progress.latest(), 0
        self.finished = threading.Event()

    def record_place(self, place: str) -> None:
        self._tell_helper(f"place {place}")
        if self._world.device.type == "cuda":
            self._stream = torch.cuda.current_stream(self._world.device)

    def run(self) -> None:
        idle = 0.0
        while True:
            allowed = max(self._timeout - idle, 3 * self._tick)
            self._tell_helper(f"within {allowed}")
            wall, cpu = time.monotonic(), time.process_time()
            if self.finished.wait(self._tick):
                return
            # A long tick counts if the GIL was busy, and not if the job was suspended.
            idle += max(self._tick, min(time.monotonic() - wall, time.process_time() - cpu))
            # A frozen rank 0 blocks the store. The extra time lets its helper process report before ours.
            self._tell_helper(f"within {allowed + self._grace / 2}")
            if self._any_rank_advanced():
                idle = 0.0
            elif idle >= self._timeout:
                self._end_unless_advancing()
                idle = 0.0

    def _any_rank_advanced(self) -> bool:
        reported, self._reported = self._reported, progress.latest()
        advanced, count = self._reported != reported, self._count
        with suppress(RuntimeError):  # the store has gone with rank 0, which the PeerMonitor reports
            self._count = self._store.add("progress", int(advanced))
        return advanced or self._count != count

    def _end_unless_advancing(self) -> None:
        """Collect the ranks' statuses, report the stuck rank and exit. Return instead if progress resumes."""
        self._tell_helper(f"within {4 * self._grace}")
        own_status = RankStatus.of(self._loop, device_is_busy=self._stream is not None and not self._stream.query())
        statuses: list[RankStatus | None] = [None] * self._world.size
        statuses[self._world.rank] = own_status
        with suppress(RuntimeError):
            self._store.set(f"status/{self._count}/{self._world.rank}", json.dumps(asdict(own_status)))
        for _ in range(int(self._grace / self._tick)):
            if self._any_rank_advanced():
                return
            statuses = [found or self._read_status(rank) for rank, found in enumerate(statuses)]
            if all(statuses) or self.finished.wait(self._tick):
                break
        reporter, message = diagnose(statuses, self._minutes)
        if all(statuses) and any(status and status.can_abandon for status in statuses):
            if self._stops_on_request(message if reporter == self._world.rank else None):
                return
            message = f"{message.splitlines()[0]} The ranks did not answer the request to save."
        # The reporting rank exits first: that ends the others, and every launcher names the first rank to exit.
        if self.finished.wait(0 if reporter == self._world.rank else self._grace):
            return
        watchdog_process.append_to_log(self._log, f"hybrid-grpo: error: {message}\n")
        exit_now(show_error(RankFailure(message)))

    def _stops_on_request(self, message: str | None) -> bool:
        """Return whether the ranks start to abandon their rollout and save.

        The rank that has the `message` prints it, and then asks all ranks to stop. A request from another rank could
        end the hang before the message is printed.
        """
        if message:
            watchdog_process.append_to_log(self._log, f"hybrid-grpo: error: {message}\n")
            show_error(RankFailure(message))
            stop.request_after_hang()
        for _ in range(int((self._grace + stop.ASYNC_GRACE_SECONDS) / self._tick)):
            self._tell_helper(f"within {4 * self._grace}")
            if self.finished.wait(self._tick) or self._any_rank_advanced():
                return True
        return False

    def _read_status(self, rank: int) -> RankStatus | None:
        with suppress(RuntimeError):
            if self._store.check([key := f"status/{self._count}/{rank}"]):
                return RankStatus(**json.loads(self._store.get(key)))
        return None

    def _tell_helper(self, line: str) -> None:
        with suppress(OSError, ValueError):  # the helper process is gone
            self._helper_input.write(f"{line}\n".encode())
