"""vLLM's GPU worker, with a line of output for each stage of a start that can take many minutes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from tqdm import tqdm
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu_worker import Worker

from hybrid_grpo.distributed import progress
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

    def compile_or_warm_up_model(self) -> Any:
        with self._stage("warming up" if self.model_config.enforce_eager else "capturing CUDA graphs"):
            result = super().compile_or_warm_up_model()
        if self.rank == 0:
            print_line(f"vLLM: ready after {monotonic() - self._began:.0f} s")
        return result

    def init_device(self) -> None:
        self._began = monotonic()
        cudagraph_utils.tqdm = _graph_progress  # relies on the capture loop using this name
        super().init_device()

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
