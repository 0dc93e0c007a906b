"""The variables that vLLM reads as it is imported. Nothing here imports vLLM."""

import os

from hybrid_grpo.rollout.cpu_plugin import SWITCH
from hybrid_grpo.runtime.world import gpu_count


def prepare_environment() -> None:
    """Call before `import vllm`. Starts no CUDA context, and may be called again."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine lives in the trainer's process
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    if gpu_count():
        # vLLM would compile this sampler as it warms up, for minutes, and never use it on requests that have a seed.
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
        # vLLM builds this all-reduce at its first use without checking for nvcc. Its custom all-reduce is next in line.
        os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
        os.environ.pop(SWITCH, None)
        return
    os.environ[SWITCH] = "1"
    os.environ.pop("VLLM_TARGET_DEVICE", None)  # "cpu" would bypass the plugin
    if os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip() == "":
        # Both values hide every GPU, but vLLM takes an empty one for a GPU yet to come, and picks Triton kernels.
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
