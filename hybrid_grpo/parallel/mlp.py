"""Megatron's dense MLP with a fused activation."""

from typing import Any

from megatron.core.transformer.mlp import MLP
from torch import Tensor

from hybrid_grpo_kernels.swiglu import swiglu


class GatedMLP(MLP):
    """Megatron's own fusion goes through torch.compile, and so compiles again when a row's length changes."""

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        gate_up, _no_bias = self.linear_fc1(hidden_states)
        return self.linear_fc2(swiglu(gate_up))
