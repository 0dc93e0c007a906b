"""Code scored by unit tests, in a subprocess with time and memory limits.

THIS IS NO SANDBOX. The model's code runs with your rights: it can read and delete your files, use the network and
lift these limits. Train in a container or a virtual machine that holds nothing of value.

hybrid-grpo score examples/unit_tests.jsonl --reward_funcs examples/unit_tests.py:passes_tests
"""

import os
import re
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

SECONDS, MEMORY_BYTES, FILE_BYTES = 5, 512 * 2**20, 2**20

# The last line shows that the tests ran to their end. The exit status wouldn't: the code could call exit(0).
RUNNER = f"""
import resource, runpy, signal
resource.setrlimit(resource.RLIMIT_AS, ({MEMORY_BYTES}, {MEMORY_BYTES}))
resource.setrlimit(resource.RLIMIT_FSIZE, ({FILE_BYTES}, {FILE_BYTES}))
signal.alarm({SECONDS + 1})  # in case the worker is killed first
passed = input()
runpy.run_path("tests.py", runpy.run_path("solution.py"))
print(passed)
"""


def passes_tests(solution_str: str, tests: str) -> dict[str, Any]:
    """Return 1 if the completion's last code block passes `tests`, a column of assert statements, or else 0."""
    blocks = re.findall(r"```(?:python3?|py)?\n(.*?)```", solution_str.rpartition("</think>")[2], re.DOTALL)
    if not blocks:
        return {"score": 0.0, "output": "no code block"}
    passed = secrets.token_hex()
    with TemporaryDirectory() as folder, Path(folder, "output").open("w+", errors="replace") as log:
        Path(folder, "solution.py").write_text(blocks[-1], encoding="utf-8", errors="replace")
        Path(folder, "tests.py").write_text(tests, encoding="utf-8")
        command = [sys.executable, "-I", "-u", "-c", RUNNER]
        with subprocess.Popen(
            command, cwd=folder, env={}, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
        ) as process:
            try:
                process.communicate(passed.encode(), timeout=SECONDS)
            except subprocess.TimeoutExpired:
                return {"score": 0.0, "output": f"took over {SECONDS} s"}
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with any processes that the code started
        log.seek(0)
        output = log.read()
    return {"score": float(passed in output), "output": output.replace(passed, "passed")[-500:].strip()}
