"""What vLLM needs for a mixture of experts whose weights are written in place, and to report its routes."""

from types import SimpleNamespace
from typing import Any

from vllm.distributed.aux_output_connector import worker as connector
from vllm.model_executor.layers.fused_moe.oracle import unquantized

from hybrid_grpo.models.architecture import Dimensions


def expert_arguments(dims: Dimensions, on_gpu: bool) -> dict[str, Any]:
    """The other kernels for a GPU swap, interleave or pad the experts' rows once they are loaded."""
    if dims.experts is None or not on_gpu:
        return {}
    heed_moe_backend()
    return {"moe_backend": "triton"}


def heed_moe_backend() -> None:
    """For each process that builds the model. With LoRA on Blackwell, vLLM asks this private function first."""
    unquantized._trtllm_bf16_lora_supported = lambda moe_config: False


def keep_routes_on_every_rank() -> None:
    """In the trainer's ranks each worker has a scheduler of its own, and each scheduler demands its requests' routes.

    Relies on the connector asking this name, and for nothing else, whether it is the one worker that keeps them.
    """
    connector.get_tp_group = lambda: SimpleNamespace(is_first_rank=True)
