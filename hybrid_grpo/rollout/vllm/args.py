"""Builds vLLM's engine arguments, and starts an engine inside a rank of the trainer."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hybrid_grpo.config.engines import VLLM_BLOCK_TOKENS, VLLM_MAX_BATCHED_TOKENS, VLLM_MAX_SEQUENCES, SamplerSettings
from hybrid_grpo.distributed.memory import peak_bytes
from hybrid_grpo.distributed.world import World, gpu_count
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.config import family_of
from hybrid_grpo.models.lora import Lora, check_vllm_lora, slot_rank
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.rollout.vllm.setup import import_vllm

import_vllm()

from vllm import EngineArgs, LLMEngine, ModelRegistry, envs  # noqa: E402
from vllm.device_allocator.alloc_conf import non_expandable_allocations  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
from vllm.usage.usage_lib import UsageContext  # noqa: E402
from vllm.utils.flashinfer import has_flashinfer  # noqa: E402
from vllm.utils.torch_utils import current_stream  # noqa: E402

from hybrid_grpo.rollout.vllm import fp8  # noqa: E402
from hybrid_grpo.rollout.vllm.patches import expert_arguments, keep_routes_on_every_rank  # noqa: E402
from hybrid_grpo.rollout.vllm.weights import SHARED_FORMAT, sharing_weights  # noqa: E402

DEFAULT_GRAPH_SEQUENCES = 512  # by default, vLLM captures decode graphs for `max_num_seqs` sequences, up to this many


@contextmanager
def process_state_kept(device: torch.device) -> Iterator[None]:
    """Restore the global random generators, the thread count and the float32 matmul precision after the block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else [], device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision(precision)


def adopt_stream(device: torch.device) -> None:
    """Switch to vLLM's CUDA stream now, so that the trainer is built on it too.

    vLLM makes its own stream the current one permanently. DDP's gradient hooks would otherwise stay on the default
    stream, and synchronize with vLLM's for every tensor.
    """
    if device.type == "cuda":
        current_stream()


def start_engine(
    source: ModelSource,
    dtype: torch.dtype,
    world: World,
    settings: SamplerSettings,
    max_model_len: int,
    kv_cache_bytes: int | None,
    *,
    shared: Weights | None,
    lora: Lora | None,
    sleeps: bool,
) -> LLMEngine:
    """Start vLLM on this rank. All ranks call this together.

    vLLM takes its GPU from LOCAL_RANK, as World does. Without `shared`, the weights are placeholders until a sync.
    """
    if current_platform.device_type != world.device.type:
        raise RuntimeError(
            f"vLLM chose the device {current_platform.device_type!r}, but this rank runs on {world.device}. "
            "Call prepare_environment() before anything imports vLLM."
        )
    tp_size = settings.tp_size
    if world.local_size % tp_size == 0:  # no TP group leaves its node, so vLLM needn't look for an outside address
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    if sleeps and world.device.type == "cuda" and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
        raise UserError(
            "vLLM's sleep needs torch's own GPU allocator. Remove backend:cudaMallocAsync from PYTORCH_ALLOC_CONF and "
            "PYTORCH_CUDA_ALLOC_CONF, or pass --sleep_level 0."
        )
    keep_routes_on_every_rank()
    all_reduce = _all_reduce_arguments(world)  # first, because it sets variables that the other arguments follow
    on_gpu = world.device.type == "cuda"
    common = common_arguments(source, dtype, lora, on_gpu, tp_size, kv_cache_bytes, settings.vllm_max_num_seqs)
    arguments = EngineArgs(
        **common,
        # With either format a tied model stays tied, even if its files hold an lm_head.
        load_format=SHARED_FORMAT if shared else "dummy",
        enable_sleep_mode=sleeps,  # without it even the KV cache is outside the pools that vLLM can release
        skip_tokenizer_init=True,
        enable_return_routed_experts=settings.router_replay,
        distributed_executor_backend="external_launcher",  # the ranks beyond a TP group become independent replicas
        max_model_len=max_model_len,
        # vLLM warms up with this many tokens, which its sequences must be able to hold.
        max_num_batched_tokens=min(VLLM_MAX_BATCHED_TOKENS, common["max_num_seqs"] * max_model_len),
        **all_reduce,
        **_device_arguments(world, settings, kv_cache_bytes),
    )
    peak_bytes(world.device)  # keeps the trainer's start-up peak, since vLLM resets torch's
    # vLLM's all-reduce shares its CUDA graphs' buffers between ranks by IPC handles, which expandable segments lack.
    with (
        process_state_kept(world.device),
        non_expandable_allocations(),
        sharing_weights(shared.tensors if shared else {}),
        fp8.checking_unchanged(shared),
    ):
        return LLMEngine.from_engine_args(arguments, UsageContext.LLM_CLASS)


def common_arguments(
    source: ModelSource,
    dtype: torch.dtype,
    lora: Lora | None,
    on_gpu: bool,
    tp_size: int,
    kv_cache_bytes: int | None,
    max_num_seqs: int | None = None,
) -> dict[str, Any]:
    """Return the engine arguments that colocated engines and servers share, so that they sample the same way."""
    if dtype == torch.float32 and on_gpu:
        # vLLM's float32 attention is a Triton kernel, whose products default to TF32.
        os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")
    overrides: dict[str, Any] = {"architectures": [_register_model(source)], "head_dtype": "float32"}
    overrides |= fp8.config_overrides(source.spec.quantization)
    if source.spec.is_multimodal:
        overrides["tie_word_embeddings"] = source.spec.tied
    has_window = any(getattr(layer.mixer, "window", None) for layer in source.spec.distinct_layers)
    if getattr(source.config, "sliding_window", None) and not has_window:
        overrides["sliding_window"] = None  # transformers ignores it in this family, and vLLM would apply it
    sequences = _max_sequences(max_num_seqs or VLLM_MAX_SEQUENCES, source.spec, tp_size, dtype.itemsize, kv_cache_bytes)
    return {
        "model": str(source.folder),
        "config_format": "hf",  # Mistral's folders also have a params.json and a tokenizer, which vLLM would prefer
        "tokenizer_mode": "hf",
        "dtype": dtype,
        "hf_overrides": partial(_text_config, overrides) if source.spec.is_multimodal else overrides,
        "generation_config": "vllm",
        "logprobs_mode": "raw_logprobs",
        "tensor_parallel_size": tp_size,
        "kv_cache_memory_bytes": kv_cache_bytes,
        "max_num_seqs": sequences,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
        "block_size": VLLM_BLOCK_TOKENS,
        "enable_extensible_kv_cache": False,  # it caps the whole process's GPU memory, the trainer's too
        "disable_log_stats": True,
        "use_tqdm_on_load": False,
        **_recurrent_arguments(source.spec, on_gpu),
        **_lora_arguments(lora, dtype, on_gpu),
        **expert_arguments(source.spec, tp_size, on_gpu),
        **(_gpu_arguments(dtype, sequences) if on_gpu else {}),
    }


def _text_config(overrides: dict[str, Any], config: PreTrainedConfig) -> PreTrainedConfig:
    """Return the text model's part of a vision-language config, so that vLLM builds no vision tower."""
    text = config.get_text_config()
    text.update(overrides)
    return text


def _max_sequences(wanted: int, spec: ModelSpec, tp_size: int, itemsize: int, kv_cache_bytes: int | None) -> int:
    """Return vLLM's `max_num_seqs`, which is no more than the recurrent states that the cache can hold.

    vLLM refuses to capture CUDA graphs for more sequences than such a model's cache has blocks.
    """
    state = spec.state_bytes(tp_size, itemsize)
    if not state or kv_cache_bytes is None:
        return wanted
    padding = VLLM_BLOCK_TOKENS * spec.cache_bytes_per_token(tp_size, itemsize)
    return min(wanted, max(kv_cache_bytes // (state + padding), 1))


def _recurrent_arguments(spec: ModelSpec, on_gpu: bool) -> dict[str, Any]:
    """Return the arguments for a model with linear attention.

    vLLM enlarges its cache blocks until one holds a recurrent state, to 500 tokens or more. Without a finer unit, each
    completion would compute a shorter prompt again.
    """
    if not spec.state_bytes(tp=1, itemsize=1):
        return {}
    kernel = {"gdn_prefill_backend": "triton"} if on_gpu else {}  # FlashInfer's needs nvcc
    return {"prefix_match_unit": VLLM_BLOCK_TOKENS, "mamba_ssm_cache_dtype": "float32", **kernel}


def _gpu_arguments(dtype: torch.dtype, sequences: int) -> dict[str, Any]:
    """Choose our worker, and avoid FlashInfer's kernels, which need nvcc and take minutes to compile at first use."""
    compilation: dict[str, Any] = {}
    if sequences > DEFAULT_GRAPH_SEQUENCES:
        compilation["max_decode_cudagraph_capture_requests"] = sequences
    if not envs.VLLM_ALLREDUCE_USE_FLASHINFER:
        compilation["pass_config"] = {"fuse_allreduce_rms": False}
    arguments: dict[str, Any] = {
        "worker_cls": "hybrid_grpo.rollout.vllm.worker.ReportingWorker",
        "enable_flashinfer_autotune": False,
        "compilation_config": compilation,
    }
    # On Blackwell, vLLM takes FlashInfer's attention for 16-bit types even where it can't be compiled.
    if current_platform.is_device_capability_family(100) and dtype != torch.float32 and not has_flashinfer():
        arguments["attention_backend"] = "FLASH_ATTN"
    return arguments


def _register_model(source: ModelSource) -> str:
    """Give vLLM its own class for the model, or it inspects that class in a subprocess that imports vLLM anew.

    Relies on the registry's `models` table and its entries' `load_model_cls`.
    """
    name = getattr(family_of(source.config), "VLLM_CLASS", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[source.config.model_type])
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    return name


def _lora_arguments(lora: Lora | None, dtype: torch.dtype, on_gpu: bool) -> dict[str, Any]:
    if lora is None:
        return {}
    check_vllm_lora(lora.rank, float32=dtype == torch.float32, on_gpu=on_gpu)
    return {
        "enable_lora": True,
        "max_loras": 1,
        "max_lora_rank": slot_rank(lora.rank),
        "lora_target_modules": lora.projections,  # a fused layer is wrapped if any of its projections is named
    }


def _all_reduce_arguments(world: World) -> dict[str, Any]:
    """Use plain NCCL if a launcher hides the node's other GPUs. vLLM's faster all-reduces map their memory directly."""
    if world.device.type != "cuda" or gpu_count() >= world.local_size:
        return {}
    os.environ.update(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0")
    return {"disable_custom_all_reduce": True}


def _device_arguments(world: World, settings: SamplerSettings, kv_cache_bytes: int | None) -> dict[str, Any]:
    share = settings.vllm_gpu_memory_utilization
    if (share is None) == (kv_cache_bytes is None):
        raise ValueError("Give exactly one of kv_cache_bytes and vllm_gpu_memory_utilization.")
    if world.device.type == "cpu":
        return {"enforce_eager": True}
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(world.device)
    # vLLM demands that this share of the GPU is free even when the cache's size is given, and its default is 0.92.
    wanted = share if kv_cache_bytes is None else kv_cache_bytes / total
    assert wanted is not None
    with world.sync_errors():
        if wanted * total > free:
            raise UserError(
                f"vLLM is to take {wanted * total / 2**30:.1f} GiB of rank {world.rank}'s GPU, but the trainer leaves "
                f"{free / 2**30:.1f} GiB free. Set --vllm_gpu_memory_utilization below {free / total:.2f}, or split "
                "the model over more GPUs."
            )
    return {"enforce_eager": settings.vllm_enforce_eager, "gpu_memory_utilization": wanted}
