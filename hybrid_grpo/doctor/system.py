"""Checks the installed packages, and a node's devices, memory and disk."""

import os
import platform
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import torch
from packaging.requirements import Requirement

from hybrid_grpo.distributed.node import check_srun_placement, srun_tasks_are_ranks
from hybrid_grpo.distributed.requirements import check_compiler, start_cuda
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.doctor.checks import CheckContext, CheckResult
from hybrid_grpo.errors import RankFailure, UserError
from hybrid_grpo.files import write_atomically
from hybrid_grpo.parallel.extensions import extensions
from hybrid_grpo.planning.hardware import GIB, node_memory

ENGINES = ("torch", "triton", "transformers", "megatron-core", "vllm")
MIN_FREE_BYTES = GIB  # of shared memory and of a disk
MAX_USED_BYTES = 2 * GIB  # of a GPU; this process's own CUDA context takes less


def check_versions(context: CheckContext) -> Iterator[CheckResult]:
    """List the main packages' versions, and compare them with the requirements of hybrid-grpo and vLLM."""
    found = [f"{name} {_version(name) or 'missing'}" for name in ENGINES]
    yield CheckResult(", ".join([f"Python {platform.python_version()}", *found]))
    if not _version("hybrid-grpo"):
        yield CheckResult("hybrid-grpo runs from a checkout that is not installed, so its pins are unknown", "note")
    for owner in filter(_version, ("hybrid-grpo", "vllm")):
        for pin in map(Requirement, metadata.requires(owner) or ()):
            applies = pin.marker is None or pin.marker.evaluate({"extra": ""})
            version = _version(pin.name)
            if not applies or (owner == "vllm" and pin.name not in ENGINES):
                continue
            if version is None or not pin.specifier.contains(version, prereleases=True):
                wanted = f"{pin.name}{pin.specifier}"
                text = f"{owner} needs {wanted}, and {version or 'none'} is installed"
                yield CheckResult(text, "FAILED", f'Run `pip install "{wanted}"`.')


def check_extensions(context: CheckContext) -> Iterator[CheckResult]:
    """Report the state of Transformer Engine and apex, and which implementation of Adam will run."""
    for extension in extensions():
        if extension.is_broken:
            yield CheckResult(f"{extension.title} {extension.state}", "FAILED", extension.fix)
        else:
            yield CheckResult(f"{extension.title} {extension.state}", "ok" if extension.is_active else "note")
    first = next((extension.title for extension in extensions() if extension.is_active), "torch")
    yield CheckResult(f"Adam and the gradient's norm are {first}'s")


def check_ranks(context: CheckContext) -> Iterator[CheckResult]:
    """Connect the ranks, and check their placement on nodes and GPUs."""
    world = context.world
    with world.sync_errors():
        if srun_tasks_are_ranks(os.environ):
            check_srun_placement(os.environ)
    world.check_devices()
    hosts = dict.fromkeys(world.gather(socket.gethostname()))
    yield CheckResult(f"{world.size} met, {world.local_size} per node, on {', '.join(hosts)}")


def check_gpus(context: CheckContext) -> Iterator[CheckResult]:
    """Check that CUDA starts, that a C compiler works, and that this rank's GPU has bfloat16 and is unused."""
    if not gpu_count():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if Path("/dev/nvidiactl").exists() and not hidden:
            yield CheckResult(
                f"this node has NVIDIA's driver, but torch for CUDA {torch.version.cuda} sees none", "FAILED"
            )
        else:
            yield CheckResult("none is visible, so everything below runs on the CPU", "note")
        return
    cuda_failures = _collect_failures(start_cuda)
    yield from cuda_failures + _collect_failures(check_compiler)
    if cuda_failures:
        return
    device = int(os.environ["LOCAL_RANK"]) % gpu_count()
    card, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
    text = f"{card.name}, {total / GIB:.0f} GiB, compute capability {card.major}.{card.minor}"
    yield CheckResult(f"{text}, CUDA {torch.version.cuda}")
    if card.major < 8:
        yield CheckResult(f"{card.name} has no bfloat16", "FAILED", "Use GPUs of the Ampere generation or newer.")
    if total - free > MAX_USED_BYTES:
        fix = "A plan counts on the whole GPU. End what `nvidia-smi` lists, or set CUDA_VISIBLE_DEVICES to idle GPUs."
        yield CheckResult(f"{(total - free) / GIB:.0f} GiB are in use already", "FAILED", fix)


def check_memory(context: CheckContext) -> Iterator[CheckResult]:
    """Report the node's RAM, and check the free space in /dev/shm."""
    free = shutil.disk_usage("/dev/shm").free
    is_needed = gpu_count() and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1  # by NCCL and vLLM, between ranks
    text = f"{node_memory() / GIB:.0f} GiB of RAM, {free / GIB:.1f} GiB free in /dev/shm"
    if free >= MIN_FREE_BYTES:
        yield CheckResult(text)
    else:
        yield CheckResult(text, "FAILED" if is_needed else "note")


def check_disk(context: CheckContext) -> Iterator[CheckResult]:
    """Check that all ranks see the same output folder, and that it and the temporary folder have free space."""
    world, probe = context.world, context.folder / "probe"
    with world.sync_errors():
        if world.is_main:
            try:
                context.folder.mkdir()
                write_atomically(probe, "written by rank 0")
            except OSError as error:
                raise UserError(f"{context.folder.parent} can't be written to ({error.strerror})") from error
    if not probe.exists():
        yield CheckResult(f"{context.folder.parent} is not the folder that rank 0 sees", "FAILED")
    elif world.rank % world.local_size == 0:
        folders = {Path(tempfile.gettempdir()): "Set TMPDIR to a larger disk: compile caches go there."}
        for folder, fix in (folders | {context.folder.parent: ""}).items():
            free = shutil.disk_usage(folder).free
            text = f"{free / GIB:.0f} GiB free in {folder}"
            yield CheckResult(text, "ok" if free >= MIN_FREE_BYTES else "FAILED", fix)


def _collect_failures(check: Callable[[], None]) -> list[CheckResult]:
    """Run a start-up check, and return its error as a result. Its message gives the cause, and then the fix."""
    try:
        check()
    except (UserError, RankFailure) as error:
        cause, _, fix = str(error).partition(". ")
        return [CheckResult(cause, "FAILED", fix)]
    return []


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
