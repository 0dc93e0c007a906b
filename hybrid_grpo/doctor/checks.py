"""The checks, in their order, and what to do when each fails."""

from collections.abc import Callable, Iterable
from pkgutil import resolve_name

from hybrid_grpo.config.doctor import LONG_CHECK_SECONDS, DoctorSettings
from hybrid_grpo.doctor.records import Check, Finding, Visit

_DO_NOT_TRAIN = "Mend the failures above first. If there are none, report this with the logs, and don't train here."
CHECKS = {
    "versions": Check("machine:check_versions", "Install hybrid-grpo into a fresh environment."),
    "extensions": Check("machine:check_extensions", "Uninstall Transformer Engine and apex, or build them again."),
    "GPUs": Check(
        "machine:check_gpus",
        "See that `nvidia-smi` works and shows a CUDA version at least as high as torch's, and check "
        "CUDA_VISIBLE_DEVICES. Docker needs --gpus all.",
    ),
    "memory": Check("machine:check_memory", "Enlarge /dev/shm: give Docker --shm-size 16g or --ipc host."),
    "ranks": Check(
        "machine:check_ranks",
        "Start one rank per GPU. Across nodes, set GLOO_SOCKET_IFNAME to an interface that all can reach.",
    ),
    "disk": Check(
        "machine:check_disk",
        "Give an --output_dir that exists, has room, and lies on a file system that all nodes share.",
        needs=("ranks",),
    ),
    "kernels": Check(
        "kernels:check_kernels",
        "Triton needs a C compiler and Python's headers (build-essential, python3-dev), and a writable "
        "TRITON_CACHE_DIR. No run on a GPU trains without it. If only some ranks differ, suspect their GPUs.",
        needs=("ranks",),
    ),
    "collectives": Check(
        "collectives:check_collectives",
        "Run again with NCCL_DEBUG=INFO, and read the logs. Across nodes, set NCCL_SOCKET_IFNAME, or try "
        "NCCL_IB_DISABLE=1. On one node, try NCCL_P2P_DISABLE=1.",
        needs=("ranks",),
    ),
    "job": Check(
        "training:check_job",
        "Do what the line above says. Without --config and --model, doctor checks the machine with a tiny model.",
        needs=("disk",),
        seconds=LONG_CHECK_SECONDS,
    ),
    "training": Check(
        "training:check_training", _DO_NOT_TRAIN, needs=("job",), ends_process=True, seconds=LONG_CHECK_SECONDS
    ),
    # In new processes, so that transformers has the memory that the trainer and vLLM held.
    "comparison": Check("training:check_comparison", _DO_NOT_TRAIN, needs=("training",), seconds=LONG_CHECK_SECONDS),
    "TE layers": Check(
        "engine:check_transformer_engine",
        "Train with --transformer_impl local, and report this with the logs.",
        needs=("comparison",),
        ends_process=True,
        seconds=LONG_CHECK_SECONDS,
    ),
}


def time_limit(name: str, settings: DoctorSettings) -> float:
    return settings.check_timeout or CHECKS[name].seconds


def function_of(name: str) -> Callable[[Visit], Iterable[Finding]]:
    """Imported when its turn comes, so that a package which can't be imported fails only the checks that need it."""
    return resolve_name(f"{__package__}.{CHECKS[name].function}")
