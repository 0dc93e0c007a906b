"""A mixture's experts in plain PyTorch, on weights that stay as they were loaded."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend


def install() -> None:
    """Relies on this being where a layer asks for its kernel. With LoRA, vLLM would choose Triton's even on a CPU."""
    unquantized_fused_moe_method.select_unquantized_moe_backend = lambda moe_config: (
        UnquantizedMoeBackend.CPU,
        PlainExperts,
    )


class PlainExperts(CPUUnquantizedExperts):
    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """The parent pads and repacks them."""

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        **_: Any,
    ) -> None:
        total = hidden_states.new_zeros(output.shape, dtype=topk_weights.dtype)  # `output` may be the input's memory
        for expert in topk_ids.unique().tolist():
            tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
            gate, up = F.linear(hidden_states[tokens], w1[expert]).chunk(2, dim=-1)
            total.index_add_(0, tokens, F.linear(F.silu(gate) * up, w2[expert]) * topk_weights[tokens, choices, None])
        output.copy_(total)
