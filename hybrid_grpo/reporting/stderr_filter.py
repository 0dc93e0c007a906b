"""A sidecar that reads a rank's file descriptor 2. The libraries' notes go to the log, and all else to the user.

It outlives a rank that aborts, so the last words of native code are never left in the log alone.
"""

import os
import re
import select
import sys
from contextlib import suppress
from pathlib import Path

NOTE = re.compile(
    rb"""(\[rank\d+\]:\s?)? (
        \[[IW]\d{3,4}\ | \[[IW]\ \w+\.\w+:\d+\] | [IW]\d{4}\ \d\d:  # c10, and glog as torch and absl write it
        | \[Gloo\] | \[transformers\] | \S+\ \[\d+\]\ NCCL\ (INFO|WARN) | NCCL\ version
        | (\(.*pid=\d+\)\ )? (DEBUG|INFO|WARNING)\ \d\d-\d\d\ \d\d:  # vLLM
        | WARNING:\ All\ log\ messages\ before\ absl
    )""",
    re.VERBOSE,
)
UNFINISHED_SECONDS = 0.2  # how long a line without its end is held back


def main(log: Path) -> None:
    rest, is_open = b"", True
    while is_open:
        chunk = None
        if select.select([0], [], [], UNFINISHED_SECONDS if rest else None)[0]:
            is_open = bool(chunk := os.read(0, 65536))
        lines = (rest + (chunk or b"")).splitlines(keepends=True)
        rest = lines.pop() if chunk and not lines[-1].endswith((b"\n", b"\r")) else b""
        with suppress(OSError):
            sys.stderr.buffer.write(b"".join(line for line in lines if not NOTE.match(line)))
            sys.stderr.buffer.flush()
        if notes := b"".join(filter(NOTE.match, lines)):
            with suppress(OSError):
                log.parent.mkdir(exist_ok=True)
                with log.open("ab") as file:
                    file.write(notes)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
