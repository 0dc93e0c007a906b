"""What vLLM needs for a mixture of experts whose weights are written in place."""

from typing import Any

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
