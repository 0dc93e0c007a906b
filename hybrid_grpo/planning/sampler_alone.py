"""The plan for a sampler with no trainer beside it, as in evaluation."""

from collections.abc import Sequence

from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.models.architecture import Architecture
from hybrid_grpo.planning.cluster import GIB
from hybrid_grpo.planning.layouts import inside_a_node, sampler_sizes
from hybrid_grpo.planning.overheads import process_bytes, usable_bytes
from hybrid_grpo.planning.reward_models import RewardModels
from hybrid_grpo.planning.sampler_memory import SamplerLoad
from hybrid_grpo.planning.shards import shards_of
from hybrid_grpo.runtime.errors import UserError


def plan_sampler(
    load: SamplerLoad,
    architecture: Architecture,
    reward_models: Sequence[str] = (),
    trust_remote_code: bool = False,
    positions: int | None = None,
) -> SamplerSettings:
    """The smallest TP with cache for half the batch, else the largest. `load.settings` come from `sampler_defaults`."""
    settings, cluster = load.settings, load.cluster
    if not settings.use_vllm:
        return settings
    rewards = RewardModels.sized(reward_models if cluster.on_gpu else (), trust_remote_code)
    judging = load.itemsize * (rewards.parameters + rewards.scoring(load.sequence_tokens))
    given = settings.vllm_tensor_parallel_size
    sizes = [given] if given else inside_a_node(sampler_sizes(load.dims), cluster) if cluster.on_gpu else [1]
    for tp in sizes:
        own = load.own_bytes(tp, shards_of(architecture).on_sampler(tp) * load.itemsize)
        room = usable_bytes(cluster) - process_bytes(cluster) - load.communication(tp) - judging - own
        cache = load.cache(tp, room, own)
        if room >= max(cache, load.batch_cache(tp) // 2):
            break
    if cache < load.least_cache(tp) or (cluster.on_gpu and room < load.least_cache(tp)):
        raise UserError(
            f"At --vllm_tensor_parallel_size {tp}, vLLM needs {own / GIB:.1f} GiB per rank, and is left too small a KV "
            f"cache for one sequence ({load.least_cache(tp) / GIB:.3g} GiB). Split it over more GPUs, and raise or "
            "leave out --vllm_kv_cache_gb and --vllm_gpu_memory_utilization."
        )
    return settings.model_copy(
        update={
            "vllm_tensor_parallel_size": tp,
            "vllm_kv_cache_gb": None if settings.vllm_gpu_memory_utilization else cache / GIB,
            "vllm_max_model_len": load.max_model_len(tp, cache, positions),
        }
    )
