"""Where the compile caches of a SLURM job's ranks are."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

RANK = """
import json, os, sys
from hybrid_grpo.distributed.environment import prepare_rank
prepare_rank()
print(json.dumps(dict(os.environ)), flush=True)
sys.stdin.read()
"""
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "VLLM_CACHE_ROOT")


@contextmanager
def running_rank(folder, job):
    """Yields the rank's caches, while it runs."""
    variables = {name: value for name, value in os.environ.items() if name not in CACHES}
    variables |= {"SLURM_JOB_ID": str(job), "WORLD_SIZE": "1", "TMPDIR": str(folder)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RANK], env=variables, **pipes) as rank:
        found = json.loads(rank.stdout.readline())
        yield {name: found.get(name) for name in CACHES}


def test_a_later_job_finds_the_caches_and_a_simultaneous_one_gets_its_own_for_vllm(tmp_path):
    with ExitStack() as running:
        first, sibling, other = (running.enter_context(running_rank(tmp_path, job)) for job in (1, 1, 2))
    with running_rank(tmp_path, 3) as later:
        assert later == first == sibling
    assert [name for name in CACHES if other[name] != first[name]] == ["VLLM_CACHE_ROOT"]
    (folder,) = {Path(cache).parent for cache in first.values()}
    assert folder.parent == tmp_path and socket.gethostname() in folder.name


def test_flashinfer_compiles_into_the_nodes_folder(tmp_path):
    with running_rank(tmp_path, 1) as caches:
        variables = os.environ | {name: value for name, value in caches.items() if value}
    show = "from flashinfer.jit import env; print(env.FLASHINFER_JIT_DIR)"
    variables["HOME"] = str(tmp_path / "home")
    found = subprocess.check_output([sys.executable, "-c", show], env=variables, text=True).splitlines()[-1]
    assert Path(found).is_relative_to(Path(caches["TRITON_CACHE_DIR"]).parent)
