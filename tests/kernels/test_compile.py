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
from hybrid_grpo_kernels import clipped_loss, experts, merge, rope, softmax_triton, swiglu, token_logprobs, widen
from hybrid_grpo_kernels.fused_loss import Head, fused_linear_loss, token_stats
from hybrid_grpo_kernels.objectives import ClippedLoss
from hybrid_grpo_kernels.tuning import choose_tiling
from tests.kernels.reference import inputs

SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}  # the most that one program may have
SHAPES = [(8192, 38_016), (8192, 19_008), (3584, 152_064), (896, 152_064), (896, 151_936)]  # hidden size, rows
CASES = [
    *[(capability, shape, torch.bfloat16) for capability in (80, 90) for shape in SHAPES],
    *[(capability, SHAPES[-1], torch.bfloat16) for capability in (86, 100, 120)],
    (90, (100, 50_257), torch.float16),
    (90, SHAPES[2], torch.float32),
]


@pytest.fixture
def compile_sweep(monkeypatch, tmp_path):
    """Makes the launches of real calls compile for a card rather than run. Returns the kernels by name."""
    token_logprobs(*inputs(tokens=1), backend="triton")  # Interpreting first must not disturb the compiler.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def run(capability, shape, dtype, tokens=7, gradients=True, beta=0.04):
        # A driver that only names a target lets `warmup` specialise the arguments as a real launch would.
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        kernels = {}

        def warm_up(kernel, grid, *arguments, **options):
            kernels[kernel.__name__] = kernel.warmup(*arguments, grid=grid, **options)

        with monkeypatch.context() as patch:
            patch.setattr(triton.runtime.driver, "_active", driver)
            patch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(capability, 10))
            patch.setattr(softmax_triton, "choose_tiling", lambda _, dtype: choose_tiling(torch.device("cuda"), dtype))
            patch.setattr("hybrid_grpo_kernels.fused_loss.matmul", lambda left, right: 0)  # would read gigabytes
            for module in (softmax_triton, clipped_loss, experts, merge, rope, swiglu, widen):
                patch.setattr(module, "launch", warm_up)
            hidden, weight = (torch.empty(count, shape[0], dtype=dtype) for count in (tokens, shape[1]))
            arguments = hidden, Head(weight, backend="triton"), torch.zeros(tokens, dtype=torch.int64)
            loss = ClippedLoss(*torch.zeros(4, tokens), 0.2, 0.2, beta)
            fused_linear_loss(*arguments, loss, None, entropy_weight=beta) if gradients else token_stats(*arguments)
            heads = torch.empty(tokens, 16, 128, dtype=dtype, requires_grad=True)
            output = swiglu.swiglu(rope.rotate(heads[:, :12], torch.empty(tokens, 128), "triton"), "triton")
            output.backward(torch.empty_like(output))
            token_rows, ends = experts.sort_by_expert(torch.zeros(tokens, 8), 16)
            states = torch.empty(tokens, 1536, dtype=dtype, requires_grad=True)
            rows = experts.permute(states, torch.empty(tokens, 8), token_rows, "triton")
            output = experts.unpermute(experts.weighted_swiglu(*rows, "triton"), token_rows, "triton")
            output.backward(torch.empty_like(output))
            experts.zero_idle_experts(torch.empty(16, 32, 32, dtype=dtype), ends, "triton")
            widen.widen(torch.empty(256, 256, dtype=torch.float8_e4m3fn), torch.empty(2, 2), dtype, "triton")
            lses = torch.empty(16, 2 * tokens), torch.empty(16, tokens)
            merged = torch.empty(2 * tokens, 16, 128, dtype=dtype)
            merge.merge_attention(merged, lses[0], torch.arange(tokens), heads.detach(), lses[1], "triton")
        return kernels

    return run


def dump(kernel, option, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, folder / "kernel.cubin"], text=True)


@pytest.mark.parametrize(("capability", "shape", "dtype"), CASES, ids=str)
def test_every_kernel_fits_the_card(capability, shape, dtype, compile_sweep, tmp_path):
    kernels = compile_sweep(capability, shape, dtype, beta=0.04 if shape[0] == 896 else 0.0)
    assert set(kernels) == public_kernels()
    for name, kernel in kernels.items():
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert "STACK:0 " in dump(kernel, "-res-usage", tmp_path), f"{name} spills registers"
        assert kernel.metadata.global_scratch_size == 0, f"{name} would need triton.set_allocator"
        assert kernel.metadata.shared <= SHARED_KIB[capability] * 1024, name
        assert not re.search(r"\.f64|\.tf32|\b(atom|red)\.", kernel.asm["ptx"]), name

    gemm = kernels["tiles_kernel"].asm["ptx"]
    if dtype == torch.float32:
        assert "mma." not in gemm
    elif capability == 90:
        assert "wgmma.mma_async" in gemm and "cp.async.bulk.tensor" in gemm
    else:
        assert ("tcgen05.mma" if capability == 100 else "mma.sync") in gemm and "cp.async" in gemm


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_hoppers_products_overlap_yet_finish_before_they_are_read(shape, compile_sweep, tmp_path):
    kernel = compile_sweep(90, shape, torch.bfloat16, gradients=False)["tiles_kernel"]
    steps = re.findall(r"warp_group_dot |pendings = \d|scf\.if|tt\.reduce\"", kernel.asm["ttgir"])
    start = steps.index("warp_group_dot ")
    # The one branch is the tile's last step. A wait inside a further one would be a race that nothing else here shows.
    assert steps[start + 1 : start + 5] == ["pendings = 1", "scf.if", "pendings = 0", 'tt.reduce"']

    # Whatever Triton asks for, ptxas may wait after every product, and says so only in a log that nobody sees.
    steps = re.findall(r"HGMMA|DEPBAR\.LE gsb0, 0x\d", dump(kernel, "-sass", tmp_path))
    assert steps[:5] == ["HGMMA"] * 4 + ["DEPBAR.LE gsb0, 0x1"]


@pytest.mark.parametrize("capability", [80, 90])
def test_one_binary_serves_every_token_count_with_or_without_gradients(capability, compile_sweep):
    first = compile_sweep(capability, SHAPES[-1], torch.bfloat16)
    for tokens, gradients in [(1, True), (16, True), (129, True), (32, False)]:
        kernels = compile_sweep(capability, SHAPES[-1], torch.bfloat16, tokens, gradients)
        assert kernels and all(kernel is first[name] for name, kernel in kernels.items())


def public_kernels():
    names = [module.name for module in pkgutil.walk_packages(hybrid_grpo_kernels.__path__, "hybrid_grpo_kernels.")]
    members = [member for name in names for member in vars(importlib.import_module(name)).values()]
    jitted = {member.__name__ for member in members if isinstance(member, triton.JITFunction)}
    return {name for name in jitted if name[0] != "_"}
