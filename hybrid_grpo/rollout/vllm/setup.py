"""Sets the variables that vLLM reads, and then imports it quickly and quietly."""

import logging
import os
import sys
import warnings
from functools import cache
from importlib import import_module

from hybrid_grpo.distributed.imports import importing
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.rollout.cpu_plugin import SWITCH

# Modules that an engine imports only as it starts. They are imported early, so that forked CPU ranks inherit them.
LATE_CPU_MODULES = (
    "hybrid_grpo.rollout.cpu_plugin.worker",
    "hybrid_grpo.rollout.cpu_plugin.layers",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.models.qwen3",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.distributed.elastic_ep.elastic_execute",
)
# Warnings that only restate how we run vLLM: for each logger, the messages' prefixes.
EXPECTED_WARNINGS = {
    "vllm.engine.arg_utils": ("The global random seed is set",),
    "vllm.config.vllm": ("Enforce eager set", "Inductor compilation was disabled"),
    "vllm.model_executor.models.utils": ("Attempted to load weight %s with dtype",),  # a server's --torch_dtype
    "vllm.renderers.base": ("Using None for EOS token id",),
    "vllm.v1.engine.input_processor": ("vLLM has deprecated support for supporting different tokenizers",),
    "vllm.utils.jit_monitor": ("%s %s during inference",),  # it mistakes the trainer's Triton kernels for vLLM's
    "vllm.utils.torch_utils": ("OMP_NUM_THREADS=",),
    "torch.utils.cpp_extension": ("No CUDA runtime is found",),
}


def prepare_environment() -> None:
    """Set vLLM's environment variables. Call before `import vllm`. It creates no CUDA context, and can be repeated."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine lives in the trainer's process
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ["VLLM_MAX_STOP_STRINGS"] = str(sys.maxsize)  # its default of 4 would refuse longer --stop_words
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    if gpu_count():
        # vLLM would compile this sampler as it warms up, for minutes, and never use it on requests that have a seed.
        os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
        # vLLM builds this all-reduce at its first use without checking for nvcc. It falls back to its custom one.
        os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
        os.environ.pop(SWITCH, None)
        return
    os.environ[SWITCH] = "1"
    os.environ.pop("VLLM_TARGET_DEVICE", None)  # "cpu" would bypass the plugin
    if os.environ.get("CUDA_VISIBLE_DEVICES", "unset").strip() == "":
        # Both values hide every GPU, but with an empty one vLLM still expects a GPU, and picks Triton kernels.
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


@cache
def import_vllm() -> None:
    """Prepare the environment and do the slow imports. Starts no thread and computes nothing, so a fork may follow."""
    prepare_environment()
    for name in EXPECTED_WARNINGS:
        logging.getLogger(name).addFilter(_is_unexpected)
    warnings.filterwarnings("ignore", "`torch.distributed.all_gather_into_tensor` is deprecated", FutureWarning)
    with importing():
        from vllm.config.logging import LoggingConfig
        from vllm.logger import configure_logging_if_needed

        # Left to the engine, this runs in every rank, and its time is quadratic in the loggers that exist by then.
        configure_logging_if_needed(LoggingConfig())
        for name in ("vllm.v1.engine.llm_engine", *(() if gpu_count() else LATE_CPU_MODULES)):
            import_module(name)


def _is_unexpected(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith(EXPECTED_WARNINGS[record.name])
