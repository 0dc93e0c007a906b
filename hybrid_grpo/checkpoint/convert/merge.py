"""A model's weights with a LoRA adapter added, and what the output's dtype makes of the update."""

from dataclasses import dataclass, replace

import torch

from hybrid_grpo.checkpoint.convert.stream import Source
from hybrid_grpo.models.adapters import Lora, factor_name
from hybrid_grpo.resharding.executor import Sliceable
from hybrid_grpo.resharding.files import StoredTensor, WeightFiles
from hybrid_grpo.runtime.errors import UserError

NOTICEABLE_ERROR = 0.01
ALL = slice(None)


@dataclass
class Rounding:
    """Sums over the adapted weights that have been read so far."""

    update_squares: float = 0.0
    error_squares: float = 0.0
    adapted: int = 0
    moved: int = 0

    def add(self, update: torch.Tensor, kept: torch.Tensor) -> None:
        """`kept` is how far the stored weights moved."""
        update, error = update.flatten(), (kept - update).flatten()
        self.update_squares += update.dot(update).item()
        self.error_squares += error.dot(error).item()
        self.adapted += kept.numel()
        self.moved += int(kept.bool().count_nonzero())

    def report(self, dtype_name: str) -> str:
        if not self.update_squares:
            return "The adapter's update is zero, so the merged model equals its base."
        error = (self.error_squares / self.update_squares) ** 0.5
        advice = error > NOTICEABLE_ERROR and dtype_name != "float32"
        return (
            f"Rounding to {dtype_name} changes the adapter's update by {error:.2%} of its norm, and leaves "
            f"{1 - self.moved / self.adapted:.2%} of the adapted weights as they were."
        ) + " To keep it, pass --torch_dtype float32, or serve the adapter unmerged." * advice


@dataclass(frozen=True)
class _Merged:
    """W + scale * B A, computed in float32 for each slice that is read."""

    base: Sliceable
    a: StoredTensor
    b: StoredTensor
    scale: float
    dtype: torch.dtype
    rounding: Rounding

    def __getitem__(self, index: tuple[slice, ...]) -> torch.Tensor:
        rows, columns = index
        a, b = self.a[ALL, columns].float(), self.b[rows, ALL].float()
        if not (a.isfinite().all() and b.isfinite().all()):
            raise UserError(f"{self.b.path} has NaN or infinite values in {self.b.name} or its A. Use an earlier one.")
        base, update = self.base[index], (b @ a).mul_(self.scale)
        merged = (update + base).to(self.dtype)
        self.rounding.add(update, merged.float() - base.to(self.dtype))
        return merged


def merged(base: Source, lora: Lora, factors: WeightFiles, rounding: Rounding) -> Source:
    """`base` holds whole tensors under their checkpoint names. `rounding` fills as the result is read."""
    tensors = dict(base.tensors)
    for module in lora.modules:
        name = f"{module}.weight"
        a, b = (factors.tensors[factor_name(module, factor)] for factor in "AB")
        tensors[name] = _Merged(tensors[name], a, b, lora.scale, base.dtypes[name], rounding)
    return replace(base, tensors=tensors)
