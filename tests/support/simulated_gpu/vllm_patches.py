"""What vLLM needs from the hardware besides kernels, and smaller batches for its warm-up.

The CUDA platform, GPU worker, model runner, sampler, LoRA kernels, graph manager and sleep allocator are vLLM's own.
"""

import ctypes
import inspect
import os
import weakref
from contextlib import contextmanager

from wrapt import register_post_import_hook

from tests.support.simulated_gpu import torch_kernels, vllm_kernels  # noqa: F401
from tests.support.simulated_gpu.state import check_memory, gpu_of, on_plain_cpu, put_on, state, tensors_in

# vLLM warms up at its largest batch and captures over 50 graphs, which would take the interpreter hours.
MAX_SEQUENCES, MAX_BATCHED_TOKENS, CAPTURE_SIZES = 8, 64, [8]
PATCHES = {}
POOLED = weakref.WeakValueDictionary()  # the storages of all memory pools, by address


def after_import(module):
    return lambda patch: PATCHES.setdefault(module, patch)


@after_import("vllm.v1.engine.llm_engine")
def shrink_batches(module):
    start = module.LLMEngine.from_engine_args

    def start_small(arguments, *args, **kwargs):
        arguments.max_num_seqs = min(arguments.max_num_seqs, MAX_SEQUENCES)
        arguments.max_num_batched_tokens = MAX_BATCHED_TOKENS
        arguments.compilation_config.cudagraph_capture_sizes = list(CAPTURE_SIZES)
        return start(arguments, *args, **kwargs)

    module.LLMEngine.from_engine_args = start_small


@after_import("vllm.compilation.backends")
def run_traced_graphs_as_they_are(module):
    """Dynamo traces the model and vLLM splits the graph, but Inductor's GPU code could not run."""
    module.make_compiler = lambda *args, **kwargs: module.EagerAdaptor()


@after_import("vllm.compilation.compiler_interface")
def skip_inductors_warm_up(module):
    module.trigger_inductor_lazy_init = lambda device: None


@after_import("vllm.distributed.device_communicators.custom_all_reduce")
def skip_custom_all_reduce(module):
    """It maps the other GPUs' memory. vLLM then uses its process group."""
    module.custom_ar = False


@after_import("vllm.lora.ops.triton_ops.utils")
def use_large_lora_tiles(module):
    """The interpreter's time goes with the number of programs."""
    configs = module.get_lora_op_configs

    def with_large_tiles(op_type, *args, **kwargs):
        tiles = {"shrink": {"split_k": 1, "block_k": 512}, "expand": {"block_n": 2048}}.get(op_type, {})
        return configs(op_type, *args, **kwargs) | tiles

    module.get_lora_op_configs = with_large_tiles


@after_import("vllm.third_party.flash_linear_attention.ops.op")
def look_up_builtins_at_each_call(module):
    """The interpreter replaces `tl.exp` and others during a launch, which would miss this module's aliases."""
    for name in ("exp", "exp2", "log", "log2"):
        setattr(module, name, lambda x, name=name: getattr(module.tl, name)(x))


@after_import("vllm.vllm_flash_attn.cute.interface")
def compute_flash_attention_4_in_pytorch(module):
    """Calls are bound to the real functions' signatures, and then go to the PyTorch form of FlashAttention-2."""
    blocks = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")

    def replace(name, tensors, compute):
        signature = inspect.signature(getattr(module, name))

        def call(*args, **kwargs):
            given = signature.bind(*args, **kwargs).arguments
            inputs = tensors_in(given.values())
            assert {gpu_of(tensor) for tensor in inputs} == {state.current_device}
            check_memory(name, inputs)
            state.kernels[f"flash_attention_4::{name}"] += 1
            values = [*(given.pop(each) for each in (*tensors, *blocks)), 0.0, given.pop("causal"), False]
            scale = given.pop("softmax_scale")
            assert given == ({"return_lse": True} if name == "_flash_attn_fwd" else {})
            with on_plain_cpu():
                return tuple(put_on(result, state.current_device) for result in compute(*values, scale=scale))

        setattr(module, name, call)

    replace("_flash_attn_fwd", ("q", "k", "v"), torch_kernels.flash_forward)
    replace("_flash_attn_bwd", ("dout", "q", "k", "v", "out", "lse"), torch_kernels.flash_backward)


class Pool:
    """A memory pool of vLLM's sleep allocator. Each storage is an allocation of its own."""

    def __init__(self, allocator):
        self._allocator, self._own = allocator, weakref.WeakSet()

    def add(self, storage):
        if storage.nbytes():
            address = storage.data_ptr()
            self._own.add(storage)
            POOLED[address] = storage
            self._allocator._python_malloc_callback((storage.gpu, storage.nbytes(), address, 0))
            weakref.finalize(storage, self._allocator.pointer_to_data.pop, address, None).atexit = False

    def snapshot(self):
        sizes = {storage.data_ptr(): storage.nbytes() for storage in self._own}
        return [
            {"address": address, "allocated_size": size, "blocks": [{"address": address, "state": "active_allocated"}]}
            for address, size in sizes.items()
        ]


@after_import("vllm.device_allocator.cumem")
def simulate_virtual_memory(module):
    """Fill in the allocator's hooks for other devices. Memory that is mapped again holds NaN, or -1 in integers."""

    def unmap(handle):
        _, size, address, _ = handle
        POOLED[address].is_unmapped = True
        ctypes.memset(address, 0xFF, size)
        state.kernels["cuMemUnmap"] += 1

    def map_again(handle):
        POOLED[handle[2]].is_unmapped = False

    @contextmanager
    def use_pool(allocator):
        state.pools.append(Pool(allocator))
        try:
            yield state.pools[-1], None
        finally:
            state.pools.pop()

    allocator = module.CuMemAllocator
    allocator._unmap_and_release, allocator._create_and_map = staticmethod(unmap), staticmethod(map_again)
    allocator._copy = staticmethod(lambda source, target, size: ctypes.memmove(target, source, size))
    allocator._use_memory_pool_with_allocator = use_pool
    module.PIN_MEMORY = False


def install():
    os.environ.update(
        VLLM_DISABLE_PYNCCL="1",  # these two load NCCL and map peers' memory themselves
        VLLM_ALLREDUCE_USE_SYMM_MEM="0",
        VLLM_DISABLE_COMPILE_CACHE="1",
        VLLM_USE_AOT_COMPILE="0",
    )
    for module, patch in PATCHES.items():
        register_post_import_hook(patch, module)
