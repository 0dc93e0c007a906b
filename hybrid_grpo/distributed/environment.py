"""Sets a rank's thread count, network interface and compile caches. Variables that the user has set are kept."""

import fcntl
import os
import socket
import tempfile
from itertools import count
from pathlib import Path

import torch

from hybrid_grpo.distributed.world import gpu_count

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
# Jobs on one node can share these: Triton and Inductor rename finished files into place, and the others take locks.
CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "flash_attention",
}
JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "MASTER_PORT")  # equal for the ranks of one job


def prepare_rank() -> None:
    """Set this rank's default environment. Call after torchrun's variables are set, and before the rendezvous."""
    size = int(os.environ["WORLD_SIZE"])
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # On a GPU, more threads would only compete with the thread that launches the kernels.
    threads = 1 if gpu_count() else max(len(os.sched_getaffinity(0)) // local_size, 1)
    defaults = {"OMP_NUM_THREADS": str(threads)}
    if local_size == size:  # on one node, gloo, NCCL and vLLM need not listen on the network
        defaults |= LOOPBACK
    if local_size < size or "SLURM_JOB_ID" in os.environ:
        # The usual caches are in the home folder. A cluster shares that, and compilers on two nodes corrupt its files.
        folder = _private_folder()
        defaults |= {name: str(folder / cache) for name, cache in CACHES.items()}
        if "VLLM_CACHE_ROOT" not in os.environ:
            job = "-".join(os.environ.get(name, "") for name in JOB_VARIABLES)
            defaults["VLLM_CACHE_ROOT"] = str(_claim_vllm_cache(folder, job))
        _unset_default_inductor_cache()
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def _unset_default_inductor_cache() -> None:
    """Unset the default that importing torch's compiler writes to the variable, where it looks like a user's choice."""
    folder = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""))
    if folder.name.startswith("torchinductor_") and str(folder.parent) in ("/tmp", tempfile.gettempdir()):
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]


def _claim_vllm_cache(folder: Path, job: str) -> Path:
    """Return the cache that this job has claimed, or else claim the first that no running job uses.

    vLLM writes its files in place, so two jobs must not compile into one folder at once. Each rank holds a shared lock
    on the claim until it ends.
    """
    with (folder / "claims.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError:  # a file system that has no locks
            return folder / f"vllm-job-{job}"
        claim = next((path for path in folder.glob("vllm-*.claim") if path.read_text() == job), None)
        if claim is None:
            claim = next(filter(_is_unlocked, (folder / f"vllm-{index}.claim" for index in count())))
            claim.write_text(job)
        fcntl.flock(os.open(claim, os.O_RDONLY), fcntl.LOCK_SH)
    return claim.with_suffix("")


def _is_unlocked(path: Path) -> bool:
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def _private_folder() -> Path:
    """Return the folder for all of this user's jobs on this node. It will hold code, so it must be the user's own."""
    user = os.environ.get("SLURM_JOB_UID", os.getuid())  # a container may show every user as root
    folder = Path(tempfile.gettempdir()) / f"hybrid-grpo-{user}-{socket.gethostname()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder if folder.lstat().st_uid == os.getuid() else Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
