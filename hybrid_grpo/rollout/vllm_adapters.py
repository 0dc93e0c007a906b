"""One LoRA adapter that stays in vLLM's slot for good, and is updated there in place.

Loading each update as a new adapter would take whole factors through the host on every rank.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.lora.request import LoRARequest

from hybrid_grpo.models.adapters import Lora, factor_name
from hybrid_grpo.models.architecture import Architecture
from hybrid_grpo.resharding.model_layouts import Seat, sharded_layout
from hybrid_grpo.resharding.weights import Weights

POLICY_ADAPTER = LoRARequest("policy", 1, "/held/in/memory")  # if vLLM ever dropped it, it would look there and fail


class AdapterSlot:
    """`factors` are views of the buffers that vLLM's kernels and CUDA graphs read."""

    def __init__(self, runner: Any, architecture: Architecture, lora: Lora, seats: Sequence[Seat], rank: int) -> None:
        self.request = POLICY_ADAPTER
        # Relies on the runner's `lora_manager`, which makes zero adapters for the warm-up. Pinning copies this one
        # into the only slot, and vLLM then has no cause to write there again.
        runner.lora_manager.add_dummy_lora(self.request, rank=1)
        runner.pin_lora(self.request.lora_int_id)
        views = dict(_views(runner.get_model(), architecture, lora))
        self.factors = Weights(sharded_layout(lora.table, seats), rank, views)
        self._scale = lora.scale
        self._scaled_at = dict.fromkeys((factor_name(module, "B") for module in lora.modules), -1)  # version counters
        for factor in views.values():
            factor.fill_(torch.nan)

    def scale_written(self) -> None:
        """vLLM's kernels expect alpha / rank to be part of B."""
        factors = self.factors.tensors
        if stale := [name for name, version in self._scaled_at.items() if factors[name]._version == version]:
            raise RuntimeError(f"{stale[0]} was not written since the last update, and would be scaled twice.")
        self._scaled_at = {name: factors[name].mul_(self._scale)._version for name in self._scaled_at}


def _views(model: torch.nn.Module, architecture: Architecture, lora: Lora) -> Iterator[tuple[str, torch.Tensor]]:
    """Relies on a LoRA layer having one buffer per fused projection, in their order, split as that projection is.

    `lora_a_stacked` holds [slots, 1, rank, inputs], and `lora_b_stacked` [slots, 1, outputs, rank].
    """
    fused: dict[str, list[str]] = {}
    for tensor in architecture.tensors:
        fused.setdefault(tensor.fused_name.removesuffix(".weight"), []).append(tensor.name.removesuffix(".weight"))
    for owner, modules in fused.items():
        for index, module in enumerate(modules):
            if module in lora.modules:
                layer: Any = model.get_submodule(owner)
                yield factor_name(module, "A"), layer.lora_a_stacked[index][0, 0, : lora.rank]
                yield factor_name(module, "B"), layer.lora_b_stacked[index][0, 0, :, : lora.rank]
