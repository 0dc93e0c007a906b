"""What vLLM needs for a mixture of experts whose weights are written in place."""

from typing import Any

from vllm.model_executor.layers.fused_moe.oracle import unquantized

from hybrid_grpo.models.architecture import Dimensions
from hybrid_grpo.runtime.world import World


def expert_arguments(dims: Dimensions, world: World) -> dict[str, Any]:
    """The other kernels for a GPU swap, interleave or pad the experts' rows once they are loaded."""
    if dims.experts is None or world.device.type != "cuda":
        return {}
    # Private. With LoRA on Blackwell, vLLM asks this before it looks at `moe_backend`.
    unquantized._trtllm_bf16_lora_supported = lambda moe_config: False
    return {"moe_backend": "triton"}
