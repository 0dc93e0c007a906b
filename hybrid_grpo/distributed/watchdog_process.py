"""A helper process that ends a rank whose watchdog thread is silent, as happens while stuck code holds the GIL.

Each line on its stdin is `place TEXT`, the rank's current phase, or `within SECONDS`, the deadline for the next line.

`faulthandler.dump_traceback_later(exit=True)` can't replace this process. Its timer counts wall time, so it would end a
job that the scheduler suspended. It can't fire in a frozen process, and its report names no rank, phase or fix.
"""

import os
import select
import signal
import time
from contextlib import suppress
from pathlib import Path

from hybrid_grpo.distributed.background import exit_with_parent

DUMP_SIGNAL = signal.SIGRTMIN + 7  # makes the rank's faulthandler write its stacks to a file
POLL_SECONDS = 0.25  # polls are counted instead of wall time, so that suspending the job triggers no timeout


def append_to_log(log: Path, text: str) -> None:
    """Append to a rank's log, creating the file on first use. A log that can't be written does not stop the run."""
    with suppress(OSError):
        log.parent.mkdir(exist_ok=True)
        with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)


def watch_rank(pid: str, rank: str, stacks: str, log: str) -> None:
    """Run the helper process. `stacks` is the file to which the rank's faulthandler writes."""
    exit_with_parent(int(pid))  # the end of stdin is not enough: a child of the rank may still hold the pipe
    if silence := _await_silence():
        place, seconds = silence
        with suppress(ProcessLookupError):
            _end_rank(int(pid), rank, place, seconds, Path(stacks), Path(log))


def _await_silence() -> tuple[str, float] | None:
    """Wait for a missed deadline, and return the rank's place and its seconds of silence. None if stdin closes."""
    place, allowed, silent, rest = "start-up", float("inf"), 0.0, b""
    while silent < allowed:
        if not select.select([0], [], [], POLL_SECONDS)[0]:
            silent += POLL_SECONDS
            continue
        if not (chunk := os.read(0, 65536)):
            return None
        *lines, rest = (rest + chunk).split(b"\n")
        for kind, _, value in (line.decode().partition(" ") for line in lines):
            if kind == "place":
                place = value
            else:
                allowed = float(value)
            silent = 0.0
    return place, silent


def _end_rank(pid: int, rank: str, place: str, seconds: float, stacks: Path, log: Path) -> None:
    """Report the rank's stacks on stderr and in its log, and kill the rank."""
    os.kill(pid, DUMP_SIGNAL)
    time.sleep(1)
    report = (
        f"hybrid-grpo: error: Rank {rank} is stuck in {place}, so the watchdog ends the job. It has not answered "
        f"for {seconds:.0f} s: its code holds the GIL, or its process is frozen. If it was only slow, raise "
        f"--watchdog_minutes.\n{stacks.read_text(errors='replace') or 'It gave no stack.'}\n"
    )
    with suppress(OSError):
        os.write(2, report.encode())
    append_to_log(log, report)
    os.kill(pid, signal.SIGALRM)  # a death by SIGKILL would be reported as a possible lack of memory
    time.sleep(1)
    if os.getppid() == pid:
        os.kill(pid, signal.SIGKILL)
