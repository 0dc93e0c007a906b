"""Starts the sampler that the settings ask for. The other engine is never imported."""

import torch

from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.models.adapters import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.weights import Weights
from hybrid_grpo.rollout.sampler import LocalSampler
from hybrid_grpo.runtime.world import World


def sampler_class(settings: SamplerSettings) -> type:
    """Does the engine's slow imports."""
    if settings.uses_server:
        from hybrid_grpo.rollout.server.sampler import ServerSampler

        return ServerSampler
    if not settings.use_vllm:
        from hybrid_grpo.rollout.transformers_sampler import TransformersSampler

        return TransformersSampler
    from hybrid_grpo.rollout.vllm_sampler import VllmSampler

    return VllmSampler


def adopt_engine_stream(settings: SamplerSettings, device: torch.device) -> None:
    """Call before any weights load."""
    if settings.use_vllm:
        from hybrid_grpo.rollout.vllm_engine import adopt_stream

        adopt_stream(device)


def start_sampler(
    source: ModelSource,
    dtype: torch.dtype,
    world: World,
    settings: SamplerSettings,
    *,
    lora: Lora | None,
    shared: Weights | None = None,
    sleep_level: int = 0,
) -> LocalSampler:
    """All ranks call this together, with planned settings."""
    engine = sampler_class(settings)
    if not settings.use_vllm:
        return engine(source, dtype, world, shared=shared, lora=lora)
    assert settings.vllm_max_model_len
    sizes = settings.vllm_max_model_len, settings.kv_cache_bytes
    return engine(source, dtype, world, settings, *sizes, shared=shared, lora=lora, sleep_level=sleep_level)
