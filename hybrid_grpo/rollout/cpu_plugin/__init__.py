"""Runs vLLM's PyPI wheel, which ships no CPU kernels, on a CPU.

The scheduler, prefix cache, models and tensor parallelism are vLLM's; the compiled parts are replaced by plain PyTorch.
Every vLLM process in the environment imports this file, so it imports nothing heavy.
"""

import os

SWITCH = "HYBRID_GRPO_VLLM_ON_CPU"


def register() -> str | None:
    """Return the platform's class, as the `vllm.platform_plugins` entry point.

    A plugin takes precedence over CUDA, so this returns None unless the environment variable is set.
    """
    return f"{__name__}.platform.PlainCpuPlatform" if os.environ.get(SWITCH) == "1" else None
