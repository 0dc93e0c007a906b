"""Checks what a GPU node needs besides Python packages: a recent driver, a C compiler and Python's headers."""

import ctypes
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from hybrid_grpo.errors import RankFailure, UserError, first_line

OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version


def check_driver() -> None:
    """Refuse a driver for an older major version of CUDA than torch's. Does not start CUDA."""
    version = _driver_version()
    if version is None or torch.version.cuda is None:  # `start_cuda` reports a driver that can't be asked
        return
    major, needed = version // 1000, int(torch.version.cuda.split(".")[0])
    if major < needed:
        wanted = f"version {OLDEST_DRIVERS[needed]} or later" if needed in OLDEST_DRIVERS else f"one for CUDA {needed}"
        raise UserError(
            f"The NVIDIA driver supports CUDA {major}.{version % 1000 // 10}, and torch is built for CUDA "
            f"{torch.version.cuda}. Install a newer driver ({wanted}), or put NVIDIA's cuda-compat libraries on "
            "LD_LIBRARY_PATH. CUDA_VISIBLE_DEVICES=-1 hides the GPUs."
        )


def start_cuda() -> None:
    """Initialize CUDA as torch's first call would, with no context, and explain a failure."""
    check_driver()
    try:
        torch.cuda.init()
    except RuntimeError as error:
        # Not a UserError: a requeued job may get another node.
        raise RankFailure(
            f"GPUs are visible, but CUDA can't start ({first_line(error)}). Check that `nvidia-smi` works, and that a "
            "container has libcuda.so.1 (NVIDIA_DRIVER_CAPABILITIES=compute,utility)."
        ) from error


def check_compiler() -> None:
    """Refuse a node on which Triton could not build its C module, using the compiler and headers that Triton would."""
    need = "On a GPU, Triton compiles a C module as it starts"
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    if not (compiler and shutil.which(compiler)):
        problem = f"CC={compiler} is no program" if "CC" in os.environ else "PATH has no C compiler"
        raise UserError(f"{need}, and {problem}. Install gcc (Debian: build-essential), or name a compiler in CC.")
    headers = sysconfig.get_path("include", "posix_prefix")
    with TemporaryDirectory() as folder:
        source = Path(folder) / "probe.c"
        source.write_text("#include <Python.h>\n")
        command = [compiler, str(source), "-shared", "-fPIC", f"-I{headers}", "-o", f"{folder}/probe.so"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return
    if not (Path(headers) / "Python.h").is_file():
        package = f"python3.{sys.version_info.minor}"
        raise UserError(
            f"{need}, and {headers} has no Python.h. Install Python's headers (Debian: {package}-dev, Red Hat: "
            f"{package}-devel), or make the environment again from a Python that has them, such as uv's."
        )
    lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
    cause = next((line for line in lines if "error" in line), lines[-1])
    raise UserError(
        f"{need}, and the compiler {compiler} fails ({cause}). Install gcc with the C library's headers "
        "(Debian: build-essential), or name a working compiler in CC."
    )


def _driver_version() -> int | None:
    """Return 1000 * major + 10 * minor, from the libcuda that CUDA would load. The call needs no `cuInit`."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else version.value
