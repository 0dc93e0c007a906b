"""A small process beside a rank, for what the rank can't do once it is frozen or dead."""

import subprocess
import sys
from types import ModuleType

from hybrid_grpo.runtime import stop


def start_sidecar(script: ModuleType, *args: object) -> subprocess.Popen[bytes]:
    """Runs a module that imports the standard library alone, with a pipe for its input and our stderr for its output.

    It never sees a request to stop, which SLURM and Ctrl-C send to every process, so it must end with its input.
    """
    command = [sys.executable, "-I", "-S", str(script.__file__), *map(str, args)]
    with stop.held_back():
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
