"""A vLLM worker for the CPU, which also imitates a GPU's sleep mode and CUDA graphs so that their misuse shows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from hybrid_grpo.rollout.base import CACHE, WEIGHTS
from hybrid_grpo.rollout.cpu_plugin import layers, ops
from hybrid_grpo.rollout.vllm.weights import SHARED_FORMAT

LORA_BUFFERS = ("lora_a_stacked", "lora_b_stacked")


class RoutedExpertsRunner(StandaloneCPUModelRunner):
    """vLLM's CPU model runner, extended to return each token's experts for router replay."""

    def initialize_kv_cache(self, kv_cache_config: Any, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)
        self._connector = get_aux_output_connector(self.model, self.vllm_config)
        self._connector.initialize_output_storage(kv_cache_config)

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        self._connector.begin_step(scheduler_output.aux_output_connector_metadata)
        return super().execute_model(scheduler_output, *args, **kwargs)

    def sample_tokens(self, grammar_output: Any) -> Any:
        state = self.execute_model_state
        pending = state and self._connector.prepare_output(state.input_batch)
        output = super().sample_tokens(grammar_output)
        if pending:
            sampled = np.array([len(ids) for ids in output.sampled_token_ids])
            pending.enqueue_cpu_copy(num_sampled=sampled, num_rejected=np.zeros_like(sampled))
            output.aux_output_connector_output = pending.process_output()
        return output

    def shutdown(self) -> None:
        self._connector.close()
        super().shutdown()


class PlainWorker(Worker):
    """Extends the GPU worker, because vLLM's CPUWorker needs NUMA tools and patches torch's streams process-wide."""

    def init_device(self) -> None:
        ops.install()
        layers.install()
        self.device = torch.device("cpu")
        self._backups: list[tuple[torch.Tensor, torch.Tensor]] = []
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        runner = RoutedExpertsRunner if self.vllm_config.aux_output_config.enabled else StandaloneCPUModelRunner
        self.model_runner = runner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Record every parameter's address, as a GPU's CUDA graphs do when they are captured here."""
        self._captured = self._addresses()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    # Some helpers are compiled even under enforce_eager, which takes seconds and a C++ compiler.
    @torch.compiler.set_stance("force_eager")
    def execute_model(self, scheduler_output: Any) -> Any:
        return super().execute_model(scheduler_output)

    @torch.compiler.set_stance("force_eager")
    def sample_tokens(self, grammar_output: Any) -> Any:
        addresses = self._addresses()
        if moved := [name for name, address in self._captured.items() if addresses.get(name) != address]:
            raise RuntimeError(
                f"{moved[0]} has moved since start-up ({len(moved)} in all), so on a GPU the CUDA graphs would read "
                "its old memory. Write into vLLM's parameters in place."
            )
        return super().sample_tokens(grammar_output)

    def sleep(self, level: int = 1) -> None:
        """Fill with NaN what a GPU would unmap, without freeing it. Shared weights are outside vLLM's memory pools."""
        self.discard((CACHE,))
        model = self.get_model()
        own = [] if self.load_config.load_format == SHARED_FORMAT else list(model.parameters())
        stacks = [getattr(layer, name, ()) for layer in model.modules() for name in LORA_BUFFERS]
        dropped = self._discardable_parameters(model) if level == 2 else set()  # as a GPU's worker decides it
        for tensor in (*own, *model.buffers(), *(buffer for stack in stacks for buffer in stack)):
            if tensor.untyped_storage().data_ptr() not in dropped:
                self._backups.append((tensor.data, tensor.data.clone()))
            if tensor.is_floating_point():
                tensor.data.fill_(torch.nan)

    def discard(self, tags: Sequence[str]) -> None:
        if not self.model_config.enable_sleep_mode:
            raise RuntimeError("Without enable_sleep_mode, vLLM on a GPU would release nothing, and not say so.")
        if CACHE in tags:
            for cache in self.model_runner.kv_caches:
                cache.fill_(torch.nan if cache.is_floating_point() else -1)  # raw pages: these bytes are NaN too

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        while self._backups and (tags is None or WEIGHTS in tags):
            tensor, backup = self._backups.pop()
            tensor.copy_(backup)

    def _addresses(self) -> dict[str, int]:
        parameters = self.get_model().named_parameters(remove_duplicate=False)
        return {name: parameter.data_ptr() for name, parameter in parameters}
