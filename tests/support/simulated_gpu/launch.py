"""Runs commands and functions on the simulated GPUs."""

import gc
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from hybrid_grpo.distributed.imports import importing
from tests.support.simulated_gpu import COUNT_VARIABLE, REPORT_VARIABLE, install

GPUS = 2
SLOW_IMPORTS = (
    "hybrid_grpo.trainer",
    "hybrid_grpo.rollout.vllm.engine",
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
    "megatron.core.models.mimo",
    "vllm.vllm_flash_attn.cute.interface",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.models.qwen3",
    "vllm.compilation.backends",
    "tilelang",  # by vLLM's monitor of kernel compilations
    "transformers.models.qwen2.modeling_qwen2",
)


def environment(gpus=GPUS):
    """Return variables with which a new Python process, and all that it starts, has the simulated GPUs."""
    here = Path(__file__).parent
    path = os.pathsep.join(filter(None, [str(here / "site"), str(here.parents[2]), os.environ.get("PYTHONPATH")]))
    visible = ",".join(map(str, range(gpus)))
    no_toolkit = str(here / "no-cuda-toolkit")  # like most clusters' nodes, these have no nvcc
    return {COUNT_VARIABLE: str(gpus), "CUDA_VISIBLE_DEVICES": visible, "CUDA_HOME": no_toolkit, "PYTHONPATH": path}


def on_simulated_gpus(function, *args):
    """Return function(*args), called in a new process that has two GPUs. `function` is module-level."""
    from tests.support.ranks import pickled_outcome, value_of

    return value_of(_server().submit(pickled_outcome, "fork", function, args).result())


def run_on_ranks(count, function, *args):
    """Call function(world, *args) on `count` ranks, each with a GPU, and return what each returned."""
    from tests.support.ranks import launch_ranks

    return on_simulated_gpus(launch_ranks, count, function, args)


def run_command(words, ranks=1, plant=None):
    """Run `hybrid-grpo`, after calling `plant`. Returns its outcome, and the counters of the ranks that finished."""
    with TemporaryDirectory() as folder:
        variables = {"NPROC_PER_NODE": str(ranks), REPORT_VARIABLE: folder}
        outcome = on_simulated_gpus(_run_planted, [str(word) for word in words], variables, plant)
        return outcome, [json.loads(path.read_text()) for path in sorted(Path(folder).iterdir())]


def _run_planted(words, variables, plant):
    from tests.support.command import run_here

    if plant:
        plant()
    return run_here(words, variables)


@cache
def _server():
    """Return a process that has done the slow imports, and forks for each call."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_preload)


def _preload():
    os.environ.update(environment())
    install()
    with importing():
        for name in SLOW_IMPORTS:
            import_module(name)
    gc.unfreeze = lambda: None  # vLLM would walk all that was imported, several times in every rank
    # Ranks on a GPU are spawned, and would each import all of it again. The simulation survives a fork.
    get_context = multiprocessing.get_context
    multiprocessing.get_context = lambda method=None: get_context("fork" if method == "spawn" else method)
