"""A rank's threads, network interface and compile caches, under any launcher. What the user has set is kept."""

import os
import tempfile
from pathlib import Path

import torch

from hybrid_grpo.runtime.world import gpu_count

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}
CACHES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor", "VLLM_CACHE_ROOT": "vllm"}


def prepare_rank() -> None:
    """Call once torchrun's variables are set, and before the ranks meet."""
    size = int(os.environ["WORLD_SIZE"])
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # Beside a GPU, more threads would only spin against the one that launches its kernels.
    threads = 1 if gpu_count() else max(len(os.sched_getaffinity(0)) // local_size, 1)
    defaults = {"OMP_NUM_THREADS": str(threads)}
    if local_size == size:  # no socket of gloo, NCCL or vLLM need face the network
        defaults |= LOOPBACK
    if local_size < size or "SLURM_JOB_ID" in os.environ:
        # The usual caches are in the home folder. A cluster shares that, and compilers on two nodes corrupt its files.
        folder = _private_folder(os.environ.get("SLURM_JOB_ID") or f"port-{os.environ['MASTER_PORT']}")
        defaults |= {name: str(folder / cache) for name, cache in CACHES.items()}
        _forget_torchs_default()
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))


def _forget_torchs_default() -> None:
    """Importing torch's compiler, as transformers does, puts its default folder where a user's choice would be."""
    folder = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""))
    if folder.name.startswith("torchinductor_") and str(folder.parent) in ("/tmp", tempfile.gettempdir()):
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]


def _private_folder(job: str) -> Path:
    """The same for a job's ranks on this node, and after a requeue. It will hold code, so it must be the user's own."""
    folder = Path(tempfile.gettempdir()) / f"hybrid-grpo-{os.getuid()}-{job}"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder if folder.lstat().st_uid == os.getuid() else Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
