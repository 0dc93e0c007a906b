"""When no rank makes progress: which one is stuck, and which only wait for it."""

import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hybrid_grpo.runtime import progress

FRAMES = 20  # the innermost of each stack
IDLE_THREADS = {("threading.py", "wait"), ("thread.py", "_worker"), ("lifeline.py", "_watch")}


@dataclass(frozen=True)
class Standing:
    """Where one rank is."""

    place: str
    waits: bool  # for other ranks
    idle_seconds: float
    stacks: str

    @classmethod
    def of(cls, loop: threading.Thread, device_is_busy: bool) -> "Standing":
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


def verdict(standings: Sequence[Standing | None], minutes: float) -> tuple[int, str]:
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
