"""Describes an lm_head to the fused loss, and checks the loss's inputs."""

import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hybrid_grpo_kernels.backend import resolve_backend
from hybrid_grpo_kernels.tuning import default_chunk_tokens

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class VocabShard:
    """This rank's rows of the weight begin at token id `start`. Those after the first `valid` are padding."""

    start: int
    valid: int
    group: ProcessGroup | None


@dataclass(frozen=True)
class Head:
    """An output layer: logits = hidden @ weight.T / temperature.

    The ranks of a group must use the same chunks. Give them the same number of rows, padding included, or the same
    `chunk_tokens`.
    """

    weight: Tensor  # [rows, H]
    shard: VocabShard | None = None
    temperature: float = 1.0
    backend: str = "auto"
    chunk_tokens: int | None = None

    def __post_init__(self) -> None:
        weight, shard = self.weight, self.shard
        if weight.ndim != 2 or weight.numel() == 0:
            raise ValueError(f"weight must have shape [V, H] and not be empty, got {list(weight.shape)}")
        if weight.dtype not in DTYPES:
            raise ValueError(f"weight must be float32, bfloat16 or float16, got {weight.dtype}")
        if not isinstance(self.temperature, Real) or not 0 < self.temperature < math.inf:
            raise ValueError(f"temperature must be a positive, finite number, got {self.temperature!r}")
        if self.chunk_tokens is not None and self.chunk_tokens < 1:
            raise ValueError(f"chunk_tokens must be at least 1, got {self.chunk_tokens}")
        if shard is not None and not (shard.start >= 0 and 0 <= shard.valid <= len(weight)):
            raise ValueError(f"shard must have start >= 0 and 0 <= valid <= {len(weight)}, got {shard}")
        if shard is not None and shard.valid == 0 and shard.group is None:
            raise ValueError("a shard that is all padding needs a group that holds the rest of the vocabulary")
        resolve_backend(self.backend, weight.device)

    def chunks(self, tokens: int) -> list[slice]:
        """Split `tokens` tokens into the chunks that are processed one at a time."""
        weight = self.weight
        size = self.chunk_tokens or default_chunk_tokens(len(weight), weight.device, weight.dtype, self.backend)
        return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]

    def check_inputs(self, hidden: Tensor, targets: Tensor, weight_grad: Tensor | None = None) -> None:
        """Check shapes, dtypes and devices. Values are not checked, because that would synchronize with the GPU."""
        weight = self.weight
        if hidden.ndim != 2 or hidden.shape[1] != weight.shape[1]:
            raise ValueError(f"hidden must have shape [T, {weight.shape[1]}] to fit weight, got {list(hidden.shape)}")
        if hidden.dtype != weight.dtype:
            raise ValueError(f"hidden and weight must have one dtype, got {hidden.dtype} and {weight.dtype}")
        if targets.shape != hidden.shape[:1]:
            raise ValueError(f"targets must have shape [{len(hidden)}] to fit hidden, got {list(targets.shape)}")
        if targets.dtype not in (torch.int64, torch.int32):
            raise ValueError(f"targets must be int64 or int32, got {targets.dtype}")
        if weight_grad is not None and (weight_grad.shape != weight.shape or weight_grad.dtype != torch.float32):
            raise ValueError(
                f"weight_grad must be float32 with shape {list(weight.shape)}, "
                f"got {weight_grad.dtype} with shape {list(weight_grad.shape)}"
            )
        for name, tensor in (("hidden", hidden), ("targets", targets), ("weight_grad", weight_grad)):
            if tensor is not None and tensor.device != weight.device:
                raise ValueError(f"{name} must be on weight's device, {weight.device}, got {tensor.device}")
