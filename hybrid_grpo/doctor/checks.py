"""The doctor's checks: their inputs and results, their order, and what to do when one fails."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

from hybrid_grpo.config.commands import CHECK_SECONDS, LONG_CHECK_SECONDS, DoctorSettings
from hybrid_grpo.distributed.world import World


@dataclass(frozen=True)
class CheckResult:
    """One line of the doctor's output."""

    text: str
    verdict: Literal["ok", "note", "skipped", "FAILED"] = "ok"
    fix: str = ""  # what to do about a failure; by default, the check's own fix
    blocks: bool = True  # whether a failure skips the checks that need this check

    @classmethod
    def of_errors(cls, subject: str, errors: Mapping[str, float], limits: Mapping[str, float]) -> "CheckResult":
        """Build a result that lists numerical errors, and fails if any is over its limit."""
        over = [name for name, error in errors.items() if not error <= limits[name]]  # NaN too
        notes = {name: f" (over {limits[name]:g})" for name in over}
        figures = ", ".join(f"{name} {error:.0e}{notes.get(name, '')}" for name, error in errors.items())
        return cls(f"{subject}: {figures}", "FAILED" if over else "ok")


@dataclass
class CheckContext:
    """What a check receives on each rank."""

    settings: DoctorSettings
    folder: Path  # the same on every rank; the disk check creates it
    join: Callable[[], World]

    @cached_property
    def world(self) -> World:
        """Join the other ranks on first use, so that the earlier checks work even if the ranks can't connect."""
        return self.join()


@dataclass(frozen=True)
class Check:
    function: str  # module:name, in this package. Every rank calls it with a CheckContext; it yields CheckResults
    fix: str
    needs: tuple[str, ...] = ()  # the checks that must have passed
    ends_process: bool = False  # vLLM's shutdown destroys the process groups, so new ranks are needed
    seconds: float = CHECK_SECONDS  # its time limit, unless --check_timeout is given


_DO_NOT_TRAIN = "Fix the failures above first. If there are none, report this with the logs, and don't train here."
CHECKS = {
    "versions": Check("system:check_versions", "Install hybrid-grpo into a fresh environment."),
    "extensions": Check("system:check_extensions", "Uninstall Transformer Engine and apex, or build them again."),
    "GPUs": Check(
        "system:check_gpus",
        "See that `nvidia-smi` works and shows a CUDA version at least as high as torch's, and check "
        "CUDA_VISIBLE_DEVICES. Docker needs --gpus all.",
    ),
    "memory": Check("system:check_memory", "Enlarge /dev/shm: give Docker --shm-size 16g or --ipc host."),
    "ranks": Check(
        "system:check_ranks",
        "Start one rank per GPU. Across nodes, set GLOO_SOCKET_IFNAME to an interface that all can reach.",
    ),
    "disk": Check(
        "system:check_disk",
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
        "training:check_transformer_engine",
        "Train with --transformer_impl local, and report this with the logs.",
        needs=("comparison",),
        ends_process=True,
        seconds=LONG_CHECK_SECONDS,
    ),
}


def time_limit(name: str, settings: DoctorSettings) -> float:
    """Return the seconds that a check may take."""
    return settings.check_timeout or CHECKS[name].seconds


def load_check(name: str) -> Callable[[CheckContext], Iterable[CheckResult]]:
    """Import a check's function. This happens late, so that a broken package fails only the checks that need it."""
    return resolve_name(f"{__package__}.{CHECKS[name].function}")
