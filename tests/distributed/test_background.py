import subprocess
import sys

import pytest

from hybrid_grpo.distributed.background import PACKAGE_ROOT

# Each script starts a process that shares its stdout, and that would sleep for a minute.
WATCHER = """
import sys, time
from hybrid_grpo.distributed.background import exit_with_parent
exit_with_parent(int(sys.argv[1]))
print("ready", flush=True)
time.sleep(60)
"""
CHILD = f"[sys.executable, '-c', {WATCHER!r}, str(os.getpid())]"
STARTS = {
    "child": f"subprocess.Popen({CHILD})",
    "grandchild": f"subprocess.Popen(['sh', '-c', '\"$@\"; :', '-', *{CHILD}])",
    "group": "guard = start_guarded_group()\n"
    "subprocess.Popen(['sh', '-c', 'echo ready; sleep 60'], process_group=guard.pid)",
}


@pytest.mark.parametrize("way", STARTS)
def test_a_process_exits_with_a_parent_that_is_killed_and_not_yet_reaped(way):
    imports = "import os, subprocess, sys, time\nfrom hybrid_grpo.distributed.background import start_guarded_group"
    script = f"{imports}\n{STARTS[way]}\ntime.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, cwd=PACKAGE_ROOT) as parent:
        assert parent.stdout.readline() == b"ready\n"
        with pytest.raises(subprocess.TimeoutExpired):
            parent.communicate(timeout=0.5)
        parent.kill()
        parent.communicate(timeout=20)  # reaps the parent only after every process has closed the pipe


@pytest.mark.parametrize("module", ["distributed.background", "distributed.watchdog_process", "reporting.library_logs"])
def test_a_helpers_module_needs_only_the_standard_library(module):
    subprocess.run([sys.executable, "-E", "-S", "-c", f"import hybrid_grpo.{module}"], cwd=PACKAGE_ROOT, check=True)
