"""FlashAttention-4: when it is chosen, that its real kernels compile for our calls, and on a GPU its results."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from hybrid_grpo.errors import UserError, collect_notices
from hybrid_grpo.models.config import describe
from hybrid_grpo.parallel.model import flash
from hybrid_grpo.parallel.model.attention import packed_attention
from hybrid_grpo.parallel.model.flash4 import FlashAttention4, select_attention
from tests.parallel import test_attention as reference
from tests.support.simulated_gpu.launch import on_simulated_gpus
from tests.support.tiny import tiny_config

needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="the kernels are in vLLM's wheel")

# Fake tensors make it compile and not launch. The parent package is left out, since importing it needs CUDA's driver.
COMPILE = """
import sys, types, torch, vllm
from torch._subclasses import FakeTensorMode
from hybrid_grpo.parallel.model.flash4 import MODULE, FlashAttention4, VarlenBlocks
parent = sys.modules["vllm.vllm_flash_attn"] = types.ModuleType("vllm.vllm_flash_attn")
parent.__path__ = [vllm.__path__[0] + "/vllm_flash_attn"]
kernel = FlashAttention4()
with FakeTensorMode():
    for lengths in [(150, 1, 300), (1,), (2000,) * 9]:
        ends = torch.empty(len(lengths) + 1, dtype=torch.int32, device="cuda")
        q, k = (torch.empty(sum(lengths), n, 128, dtype=torch.bfloat16, device="cuda") for n in (16, 2))
        options = VarlenBlocks(lengths, lengths, ends, ends, True), 0.1
        result = kernel.forward(q, k, k, *options)
        shapes = [x.shape for x in (*result, *kernel.backward(q, q, k, k, result, *options))]
        assert shapes == [q.shape, (16, len(q)), q.shape, k.shape, k.shape], shapes
print(*(len(getattr(sys.modules[MODULE], f"_flash_attn_{name}").compile_cache.cache) for name in ("fwd", "bwd")))
"""


@needs_vllm
def test_the_real_kernels_compile_for_hopper_once_for_all_lengths(tmp_path):
    target = {"FLASH_ATTENTION_ARCH": "sm_90a", "CUTE_DSL_ARCH": "sm_90a", "FLASH_ATTENTION_NUM_SMS": "132"}
    variables = os.environ | target | {"FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", COMPILE], env=variables, capture_output=True, text=True)
    assert result.stdout.endswith("1 1\n"), result.stderr
    assert list(tmp_path.rglob("*.o"))


def outcome(version, dtype=torch.bfloat16):
    """Return the kernel that a layer then gets, and what the user is told."""
    spec, device = describe(tiny_config()), torch.device("cuda", 0)
    try:
        with collect_notices() as notices:
            select_attention(version, spec, 2, dtype, device)
    except UserError as error:
        return None, str(error)
    return flash.choose_kernel(torch.empty(5, 4, 16, dtype=dtype, device=device)).name, " ".join(notices)


def outcomes():
    found = {"default": outcome(None), "2": outcome(2), "4": outcome(4)}
    found |= {"float32": outcome(None, torch.float32), "4 in float32": outcome(4, torch.float32)}
    backward = FlashAttention4.backward
    FlashAttention4.backward = lambda *args: [1.05 * gradient for gradient in backward(*args)]
    found |= {"wrong": outcome(None), "4 and wrong": outcome(4)}
    torch.cuda.get_device_capability = lambda device: (8, 0)
    return found | {"A100": outcome(None), "4 on an A100": outcome(4)}


@pytest.mark.simulated_gpu
def test_it_is_used_where_it_passes_its_check_and_the_user_is_told():
    expected = {
        "default": ("FlashAttention-4", "--flash_attention_version 2 turns it off"),
        "2": ("FlashAttention-2", "is FlashAttention-2."),
        "4": ("FlashAttention-4", "is FlashAttention-4."),
        "float32": ("torch's memory-efficient attention", "memory-efficient"),
        "4 in float32": (None, "a 16-bit --torch_dtype"),
        "wrong": ("FlashAttention-2", "failed its check (its dq differs from FlashAttention-2's by 5.0%)"),
        "4 and wrong": (None, "Pass --flash_attention_version 2."),
        "A100": ("FlashAttention-2", "is FlashAttention-2."),
        "4 on an A100": (None, "compute capability 9 or 10"),
    }
    found = on_simulated_gpus(outcomes)
    for case, (kernel, words) in expected.items():
        assert found[case][0] == kernel and words in found[case][1], (case, found[case])


@pytest.mark.gpu
@needs_vllm
def test_on_a_gpu_it_equals_masked_float32_attention(monkeypatch):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("needs Hopper or Blackwell")
    monkeypatch.setattr(flash, "CHECKED_KERNELS", {})
    spec = describe(tiny_config("qwen3", head_dim=128, num_key_value_heads=2))
    select_attention(4, spec, 1, torch.bfloat16, torch.device("cuda"))
    mixed, upstream = reference.random_inputs(reference.LENGTH, 128, "cuda", torch.bfloat16)
    assert isinstance(flash.choose_kernel(mixed[:, :8]), FlashAttention4)
    plan = reference.pattern_of(reference.SEGMENTS, "cuda")
    found = reference.output_and_gradients(packed_attention, mixed, upstream, plan)
    expected = reference.output_and_gradients(reference.dense_attention, mixed.float(), upstream, reference.SEGMENTS)
    assert reference.worst_error(found, expected) < reference.TOLERANCES[torch.bfloat16]
