"""The plan for `hybrid-grpo rollout`, which has its GPUs to itself and doesn't know its trainer yet."""

from hybrid_grpo.config.engines import VLLM_MAX_SEQUENCES, HardwareSettings
from hybrid_grpo.config.server import RolloutSettings
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning.cluster import GIB, Cluster
from hybrid_grpo.planning.defaults import Choices, default_dtype, prompt_limit, sampler_defaults
from hybrid_grpo.planning.sampler_alone import plan_sampler
from hybrid_grpo.planning.sampler_memory import CPU_CACHE_BYTES, SamplerLoad
from hybrid_grpo.planning.vllm_lora import SLOT_RANKS, slot_rank
from hybrid_grpo.planning.workload import ITEMSIZES
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.world import gpu_count

GPU_SHARE = 0.9  # the rest is for the weight channel and its bucket


def plan_server(asked: RolloutSettings, source: ModelSource) -> Choices[RolloutSettings]:
    """Left out, the longest sequence stays None: vLLM fits it to the cache."""
    dims, positions = source.architecture.dims, source.config.max_position_embeddings
    tp, gpus = asked.sampler.vllm_tensor_parallel_size or 1, gpu_count()
    if asked.compatibility.use_vllm(asked.sampler.use_vllm) is False:
        raise UserError("The server runs vLLM. Leave out --use_vllm false and --infer_backend, or set them to vLLM.")
    if 0 < gpus < tp and not asked.dry_run:
        raise UserError(
            f"--vllm_tensor_parallel_size {tp} needs {tp} GPUs, and {gpus} are visible. Lower it, or widen "
            "CUDA_VISIBLE_DEVICES."
        )
    if asked.vllm_max_lora_rank > SLOT_RANKS[-1]:
        raise UserError(f"--vllm_max_lora_rank is above {SLOT_RANKS[-1]}, the most that vLLM serves. Lower it.")
    cluster = Cluster.of(HardwareSettings.model_validate({}), tp, tp, dry_run=False)
    here = {"use_vllm": True, "vllm_mode": "colocate", "vllm_device": None, "vllm_tensor_parallel_size": tp}
    chosen = sampler_defaults(asked.sampler.model_copy(update=here), 1.0, dims, cluster)
    sampler, notices, dtype = chosen.settings, list(chosen.notices), default_dtype(asked.torch_dtype, cluster)
    longest = prompt_limit(positions, sampler, 1, None) + 1
    has_lora = asked.vllm_max_lora_rank > 0 and not (cluster.on_gpu and dtype == "float32")  # no such kernels
    if cluster.on_gpu:
        if not (sampler.vllm_kv_cache_gb or sampler.vllm_gpu_memory_utilization):
            sampler = sampler.model_copy(update={"vllm_gpu_memory_utilization": GPU_SHARE})
        if not asked.dry_run:  # refuses weights that leave no room for the shortest sequence that is wanted
            load = SamplerLoad(sampler, dims, cluster, ITEMSIZES[dtype], 1, 1, 1, 1, has_lora)
            plan_sampler(load, source.architecture)
    elif not sampler.vllm_kv_cache_gb:
        load = SamplerLoad(sampler, dims, cluster, ITEMSIZES[dtype], 0, longest, VLLM_MAX_SEQUENCES, 1)
        least = load.least_cache(tp) if sampler.vllm_max_model_len else 0
        sampler = sampler.model_copy(
            update={"vllm_kv_cache_gb": max(min(load.batch_cache(tp), CPU_CACHE_BYTES), least) / GIB}
        )
    if gpus > tp:
        notices.append(f"The server uses {tp} of the {gpus} visible GPUs; --vllm_tensor_parallel_size sets that.")
    if asked.sampler.vllm_device is not None:
        notices.append("--vllm_device has no effect on a server: CUDA_VISIBLE_DEVICES chooses its GPUs.")
    rank = slot_rank(asked.vllm_max_lora_rank) if has_lora else 0
    planned = asked.model_copy(update={"sampler": sampler, "torch_dtype": dtype, "vllm_max_lora_rank": rank})
    return Choices(planned, (*notices, *asked.compatibility.notices))
