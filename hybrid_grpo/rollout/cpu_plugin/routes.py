"""`enable_return_routed_experts` for vLLM's CPU runner: the calls with which its GPU runner drives the connector."""

from typing import Any

import numpy as np
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner


class RoutesRunner(StandaloneCPUModelRunner):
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
