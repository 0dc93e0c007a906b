"""vLLM's worker around its Triton-free model runner."""

from typing import Any, NoReturn

import torch
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from hybrid_grpo.rollout.cpu_plugin import ops


class PlainWorker(Worker):
    """Not built on vLLM's CPUWorker, which needs NUMA tools and patches torch's streams for the whole process."""

    def init_device(self) -> None:
        ops.install()
        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.model_runner = StandaloneCPUModelRunner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self) -> CompilationTimes:
        """A GPU captures its CUDA graphs here, and with them the address of every parameter."""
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

    def _no_sleep(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("vLLM on a CPU does not support sleep.")

    sleep = wake_up = discard = _no_sleep

    def _addresses(self) -> dict[str, int]:
        parameters = self.get_model().named_parameters(remove_duplicate=False)
        return {name: parameter.data_ptr() for name, parameter in parameters}
