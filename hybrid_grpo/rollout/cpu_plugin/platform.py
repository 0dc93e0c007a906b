"""Tells vLLM which worker and attention to use, and refuses what they can't do."""

import functools
from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

if TYPE_CHECKING:  # vllm.config needs the platform that is being loaded here
    from vllm.config import VllmConfig


class PlainCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        """Report an unknown architecture. A known one selects compiled kernels, some of which repack the weights."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing, because the wheel's kernels are for CUDA."""

    @classmethod
    def get_attn_backend_cls(cls, *args: object, **kwargs: object) -> str:
        return f"{__package__}.layers.PlainBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.layers.PlainLora"

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def check_and_update_config(cls, config: "VllmConfig") -> None:
        """Refuse unsupported features, and select our worker.

        The parent's method is not called: it tunes the compiled kernels, and overwrites LOCAL_WORLD_SIZE and
        LD_PRELOAD.
        """
        from hybrid_grpo.rollout.vllm.fp8 import METHOD  # it needs the platform that is being loaded here

        model, cache = config.model_config, config.cache_config
        unsupported = {
            "compilation": model is not None and not model.enforce_eager,
            "quantisation": model is not None
            and (model.quantization not in (None, METHOD) or cache.cache_dtype != "auto"),
            "speculative decoding": config.speculative_config is not None,
            "a KV cache of no given size": model is not None and cache.kv_cache_memory_bytes is None,
        }
        if requested := [feature for feature, wanted in unsupported.items() if wanted]:
            raise NotImplementedError(f"vLLM on a CPU does not support: {', '.join(requested)}.")
        config.parallel_config.worker_cls = f"{__package__}.worker.PlainWorker"
        config.parallel_config.disable_custom_all_reduce = True
        config.scheduler_config.async_scheduling = False  # there is no device to overlap with
        config.compilation_config.custom_ops = ["none"]  # each layer's PyTorch form
        config.compilation_config.cudagraph_capture_sizes = []
        config.kernel_config.enable_jit_warmup = False
        _allow_routed_experts()


@functools.cache
def _allow_routed_experts() -> None:
    """Let vLLM return routed experts, which our runner supports. Relies on a private list of unsupported features."""
    from vllm.config import VllmConfig

    original = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: [
        feature for feature in original(config) if not feature.startswith("routed-expert")
    ]
