"""Detects whether NVIDIA's optional packages, Transformer Engine and apex, can run here.

Megatron takes its Adam and its gradient norm from the first of the two that imports, and then fails if that package has
no GPU or was built without its kernels. So the packages that don't work are hidden from Megatron.
"""

import os
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import UserError, first_line, notify

TRANSFORMER_ENGINE, APEX = "transformer_engine", "apex"


@dataclass(frozen=True)
class _Package:
    title: str
    own_folder: str  # a subfolder that unrelated packages of the same name lack
    modules: tuple[str, ...]  # that Megatron imports
    install: str


PACKAGES = {
    TRANSFORMER_ENGINE: _Package(
        "Transformer Engine",
        "pytorch",
        ("transformer_engine.pytorch.optimizers",),
        'pip install --no-build-isolation "transformer-engine[core_cu13,pytorch]"',
    ),
    APEX: _Package(
        "apex",
        "multi_tensor_apply",
        ("apex.optimizers", "amp_C", "fused_weight_gradient_mlp_cuda"),
        "APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation git+https://github.com/NVIDIA/apex.git",
    ),
}


@dataclass(frozen=True)
class Extension:
    """The state of one optional package on this machine."""

    title: str
    state: str  # completes a sentence that starts with the title
    fix: str = ""
    is_active: bool = False
    is_broken: bool = False  # it is NVIDIA's package and there is a GPU, but it fails to import


@cache
def extension(name: str) -> Extension:
    """Return a package's state. Unless it is active, make it unimportable in this process."""
    package = PACKAGES[name]
    found = _examine(name, package)
    if not found.is_active:
        roots = {module.partition(".")[0] for module in package.modules}
        hidden = roots | {module for module in list(sys.modules) if module.partition(".")[0] in roots}
        sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail
    return found


def extensions() -> list[Extension]:
    return [extension(name) for name in PACKAGES]


def check_extensions(transformer_impl: str, *, for_other_gpus: bool) -> None:
    """Raise UserError if the layers need an extension that doesn't work. A plan for other GPUs only gets a notice."""
    for each in extensions():
        if each.is_broken:
            notify(f"{each.title} {each.state}, so it is not used. {each.fix}")
    if transformer_impl == TRANSFORMER_ENGINE and not (found := extension(TRANSFORMER_ENGINE)).is_active:
        problem = f"--transformer_impl transformer_engine: {found.title} {found.state}."
        if not for_other_gpus:
            raise UserError(f"{problem} {found.fix} Or pass --transformer_impl local.")
        notify(f"{problem} `hybrid-grpo doctor` checks the machine that is to train.")


def keep_float32_exact() -> None:
    """Stop Transformer Engine from rounding float32 to TF32, which it does despite torch's settings.

    Call this before the first GEMM.
    """
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")


def _examine(name: str, package: _Package) -> Extension:
    title, install = package.title, f"`{package.install}`"
    if (spec := find_spec(name)) is None:
        return Extension(title, "is not installed", f"Install it on a machine with a GPU: {install}.")
    if not any(Path(folder, package.own_folder).is_dir() for folder in spec.submodule_search_locations or ()):
        fix = f"For NVIDIA's, run `pip uninstall {name}`, then {install}."
        return Extension(title, "is an unrelated package of the same name, and is ignored", fix)
    if not gpu_count():
        return Extension(title, "needs a GPU, and none is visible", "Check CUDA_VISIBLE_DEVICES.")
    try:
        for module in package.modules:
            import_module(module)
    except Exception as error:  # their loaders raise OSError, RuntimeError and AssertionError too
        fix = f"Uninstall it, or build it again for this torch: {install}."
        return Extension(title, f"does not load ({first_line(error)})", fix, is_broken=True)
    version = next((each.version for each in metadata.distributions(name=name)), "of an unknown version")
    return Extension(title, f"{version} is active", is_active=True)
