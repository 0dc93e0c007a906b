"""LoRA as two matrix products. vLLM's CPU form gathers a copy of both factors for every token."""

from collections.abc import Sequence

from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class PlainLora(PunicaWrapperCPU):
    def add_lora_linear(
        self, y: Tensor, x: Tensor, a: Sequence[Tensor], b: Sequence[Tensor], scale: float, widths: Sequence[int]
    ) -> None:
        """Adds to `y` [tokens, outputs]. Relies on `token_lora_indices`: each token's slot, or -1 for none."""
        if self.no_lora:
            return
        for slot in range(len(a[0])):
            unused = (self.token_lora_indices != slot)[:, None]
            for part, down, up in zip(y.split(list(widths), dim=-1), a, b, strict=True):
                part.addmm_((x @ down[slot, 0].T).masked_fill_(unused, 0), up[slot, 0].T, alpha=scale)
