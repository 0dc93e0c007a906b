"""vLLM's GPU worker, with a line of output for each stage of a start that can take many minutes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from tqdm import tqdm
from vllm import envs
from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu_worker import Worker

from hybrid_grpo.distributed import progress
from hybrid_grpo.errors import UserError
from hybrid_grpo.reporting.terminal import print_line


class ReportingWorker(Worker):
    def load_model(self, **options: Any) -> None:
        with self._stage("loading the model"):
            super().load_model(**options)

    def determine_available_memory(self) -> int:
        """vLLM compiles the model during this call's forward pass."""
        if self.model_config.enforce_eager:
            stage = "running the model once"
        else:
            stage = "compiling the model, which takes minutes unless the result is cached"
        with self._stage(stage):
            return super().determine_available_memory()

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """Refuse a cache that is too small for CUDA graphs. vLLM's own message names none of our flags."""
        blocks, needed = kv_cache_config.num_blocks, self.scheduler_config.max_num_seqs
        if kv_cache_config.has_mamba_layers and not self.model_config.enforce_eager and blocks < needed:
            raise UserError(
                f"vLLM's cache has {blocks} blocks, and CUDA graphs need {needed} for a model with linear attention. "
                "Raise --vllm_gpu_memory_utilization, give --vllm_kv_cache_gb in its place, lower --vllm_max_num_seqs, "
                "or pass --vllm_enforce_eager true."
            )
        super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        with self._stage("warming up" if self.model_config.enforce_eager else "capturing CUDA graphs"):
            result = super().compile_or_warm_up_model()
        if self.rank == 0:
            print_line(f"vLLM: ready after {monotonic() - self._began:.0f} s")
        return result

    def init_device(self) -> None:
        self._began = monotonic()
        cudagraph_utils.tqdm = _graph_progress  # relies on the capture loop using this name
        if not envs.VLLM_ALLREDUCE_USE_FLASHINFER:
            # Qwen3.5's norms ignore that variable, and would build FlashInfer's all-reduce with nvcc. Relies on this
            # name being None where FlashInfer is missing.
            fused_allreduce_gemma_rms_norm.get_fi_ar_workspace = None
        super().init_device()
        if self.lora_config and self.parallel_config.distributed_executor_backend == "external_launcher":
            # A colocated engine's requests all have the adapter. Relies on the runner's list of the numbers of
            # adapters to capture each graph with.
            self.model_runner.lora_capture_cases.remove(0)

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        """Print the stage, and give it the watchdog's full time limit."""
        if self.rank == 0:
            print_line(f"vLLM: {name}")
        with progress.phase(f"vLLM: {name}"):
            yield


def _graph_progress[T](graphs: Sequence[T], desc: str) -> Iterator[T]:
    """Count each captured graph as progress. Unlike vLLM's bar, this one is drawn only on a terminal."""
    for graph in tqdm(graphs, desc=desc, leave=False, disable=None):
        yield graph
        progress.advance()
