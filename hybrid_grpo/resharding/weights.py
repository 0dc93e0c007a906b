"""A model's weights as one rank sees them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from hybrid_grpo.resharding.layout import Layout


@dataclass(frozen=True)
class Weights:
    """Where the trainer and the samplers meet. The tensors are the live ones, by local name, not copies."""

    layout: Layout
    rank: int
    tensors: Mapping[str, torch.Tensor]

    def __post_init__(self) -> None:
        self.layout.check(self.rank, self.tensors)

    @property
    def dtype(self) -> torch.dtype:
        """A rank may hold no part of the optimizer's state, which is float32."""
        return next((tensor.dtype for tensor in self.tensors.values()), torch.float32)
