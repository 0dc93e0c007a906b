"""The interpreter accepts code that the compiler rejects, so each kernel is also compiled, which needs no GPU."""

import importlib
import pkgutil
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

import hybrid_grpo_kernels
from hybrid_grpo_kernels import token_logprobs
from hybrid_grpo_kernels.chunk_triton import MAX_BLOCK, NUM_WARPS, logits_grad_kernel, partials_kernel
from hybrid_grpo_kernels.clipped_triton import BLOCK, clipped_loss_kernel
from tests.kernels.reference import inputs

FLOATS, IDS = torch.zeros(16), torch.zeros(16, dtype=torch.int64)
QWEN = {"WIDTH": 151_936, "BLOCK": MAX_BLOCK, "num_warps": NUM_WARPS}
GPT2 = QWEN | {"WIDTH": 50_257}  # odd, so rows aren't aligned
LAUNCHES = {
    "partials": (partials_kernel, [FLOATS, IDS, FLOATS, 7, 1.0], QWEN),
    "partials of odd rows": (partials_kernel, [FLOATS, IDS, FLOATS, 1, 1.0], GPT2),
    "bf16 gradient": (logits_grad_kernel, [FLOATS, IDS, FLOATS, FLOATS, FLOATS.bfloat16(), 1.0], QWEN),
    "fp32 gradient of odd rows": (logits_grad_kernel, [FLOATS, IDS, FLOATS, FLOATS, FLOATS, 1.0], GPT2),
    "loss with KL": (clipped_loss_kernel, [*[FLOATS] * 7, 7, 0.8, 1.2, 0.04], {"BLOCK": BLOCK}),
    "loss": (clipped_loss_kernel, [*[FLOATS] * 4, None, FLOATS, FLOATS, 1, 0.8, 1.2, 0.0], {"BLOCK": BLOCK}),
}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", LAUNCHES)
def test_compiles_without_spilling_registers(name, capability, monkeypatch, tmp_path):
    token_logprobs(*inputs(tokens=1), backend="triton")  # Interpreting first must not disturb the compiler.
    # A driver that only names a target lets `warmup` specialise the arguments as a real launch would.
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, arguments, options = LAUNCHES[name]
    compiled = kernel.warmup(*arguments, grid=(1,), **options)

    assert f".target sm_{capability}" in compiled.asm["ptx"]
    assert ".f64" not in compiled.asm["ptx"]
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"], text=True
    )
    assert re.findall(r"STACK:(\d+)", usage) == ["0"]


def test_no_kernel_is_left_out():
    names = [module.name for module in pkgutil.walk_packages(hybrid_grpo_kernels.__path__, "hybrid_grpo_kernels.")]
    members = [member for name in names for member in vars(importlib.import_module(name)).values()]
    jitted = {member.__name__ for member in members if isinstance(member, triton.JITFunction)}
    assert {name for name in jitted if name[0] != "_"} == {kernel.__name__ for kernel, _, _ in LAUNCHES.values()}
