"""A sidecar that ends a rank whose watchdog has fallen silent, as it does while stuck code holds the GIL.

Each line of its input is either `place TEXT`, or `within SECONDS`: the time by which the next such line is due.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

DUMP_SIGNAL = signal.SIGRTMIN + 7  # on which faulthandler, in the rank, writes the stacks to a file
NAP = 0.25  # naps are counted and no clock is read, so a job that was suspended has not been silent


def append_to_log(log: Path, text: str) -> None:
    """A log that can't be written is no reason to stop. The file exists once it has something to hold."""
    with suppress(OSError):
        log.parent.mkdir(exist_ok=True)
        with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)


def await_silence(pid: int) -> tuple[str, float] | None:
    """The rank's place and the seconds of its silence, or None if it has ended."""
    place, allowed, silent, rest = "start-up", float("inf"), 0.0, b""
    while silent < allowed:
        if os.getppid() != pid:  # a child of the rank may still hold the pipe
            return None
        if not select.select([0], [], [], NAP)[0]:
            silent += NAP
            continue
        if not (chunk := os.read(0, 65536)):
            return None
        *lines, rest = (rest + chunk).split(b"\n")
        for kind, _, value in (line.decode().partition(" ") for line in lines):
            place, allowed = (value, allowed) if kind == "place" else (place, float(value))
            silent = 0.0
    return place, silent


def main(pid: int, rank: str, stacks: Path, log: Path) -> None:
    if (found := await_silence(pid)) is None:
        return
    os.kill(pid, DUMP_SIGNAL)
    time.sleep(1)
    report = (
        f"hybrid-grpo: error: Rank {rank} is stuck in {found[0]}, so the watchdog ends the job. It has not answered "
        f"for {found[1]:.0f} s: its code holds the GIL, or its process is frozen. If it was only slow, raise "
        f"--watchdog_minutes.\n{stacks.read_text(errors='replace') or 'It gave no stack.'}\n"
    )
    with suppress(OSError):
        os.write(2, report.encode())
    append_to_log(log, report)
    os.kill(pid, signal.SIGALRM)  # SIGKILL alone would be taken for the system's lack of memory
    time.sleep(1)
    if os.getppid() == pid:
        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    with suppress(ProcessLookupError):
        main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
