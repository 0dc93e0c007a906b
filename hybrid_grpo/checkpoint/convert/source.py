"""The weights that a conversion reads: stored, in another layout, or with a LoRA adapter merged."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from math import prod

import torch
from tqdm import tqdm

from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.blocks import EMBEDDING
from hybrid_grpo.models.fp8 import SCALES
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.resharding.layout import Layout
from hybrid_grpo.resharding.plan import Copy, plan
from hybrid_grpo.resharding.quantize import WidenedBlocks
from hybrid_grpo.resharding.safetensors_io import StoredTensor, WeightFiles
from hybrid_grpo.resharding.transfer import Sliceable, Transfer

RANK = 0  # a conversion has one process
BUCKET_BYTES = 2**23  # read at a time; a merge needs several temporaries of this size
NOTICEABLE_ERROR = 0.01
ALL = slice(None)


@dataclass(frozen=True)
class WeightSource:
    """Tensors that are read on demand, with their layout and their output dtypes."""

    layout: Layout
    tensors: Mapping[str, Sliceable]  # by local name
    dtypes: Mapping[str, torch.dtype]  # in which each is to be written, by checkpoint name
    files: WeightFiles | None = None  # if it comes from safetensors files, whose format the output then keeps

    @classmethod
    def of(cls, files: WeightFiles) -> "WeightSource":
        return cls(files.layout, files.tensors, {name: tensor.dtype for name, tensor in files.tensors.items()}, files)

    def widened(self) -> "WeightSource":
        """Return an FP8 model's weights without their scales, to be written in bfloat16."""
        assert self.files
        stored = self.files.tensors
        tensors: dict[str, Sliceable] = {name: _widened(name, stored) for name in stored if not name.endswith(SCALES)}
        places = {name: place for name, place in self.files.places.items() if name in tensors}
        dtypes = dict.fromkeys(tensors, torch.bfloat16)
        return WeightSource(self.layout.only(tensors), tensors, dtypes, replace(self.files, places=places))

    def carried(self) -> dict[str, torch.Tensor]:
        """Return the files' tensors that the model doesn't use. Those in FP8, as in a draft head, are widened."""
        if not self.files:
            return {}
        stored = {tensor.name: tensor for tensor in self.files.carried}
        in_fp8 = [name for name in stored if name + SCALES in stored]
        plain = tuple(each for name, each in stored.items() if name.removesuffix(SCALES) not in in_fp8)
        wide = {name: _widened(name, stored)[ALL, ALL].to(self.dtypes[EMBEDDING]) for name in in_fp8}
        return replace(self.files, carried=plain).map_carried() | wide

    def cast(self, dtype: torch.dtype | None) -> "WeightSource":
        return replace(self, dtypes=dict.fromkeys(self.dtypes, dtype)) if dtype else self

    @property
    def total_bytes(self) -> int:
        return sum(prod(shape) * self.dtypes[name].itemsize for name, shape in self.layout.shapes.items())

    def stream(self, target: Layout) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the target's local tensors one at a time, with zeros as padding."""
        copies: dict[str, list[Copy]] = defaultdict(list)
        for copy in plan(self.layout, target):
            copies[copy.target.name].append(copy)
        dtypes: dict[str, set[torch.dtype]] = defaultdict(set)
        for name, shards in target.shards.items():
            dtypes[shards[0].local_name].add(self.dtypes[name])
        total = sum(prod(shape) for shape in target.shapes.values())
        with tqdm(total=total, desc="convert", unit=" weights", unit_scale=True, dynamic_ncols=True) as bar:
            for name, shape in target.local_shapes[RANK].items():
                tensor = torch.zeros(shape, dtype=reduce(torch.promote_types, dtypes[name]))
                Transfer(copies[name], World.alone(), torch.float32, BUCKET_BYTES).run(self.tensors, {name: tensor})
                if tensor.dtype == torch.float16 and torch.stack(tensor.aminmax()).isinf().any():
                    raise UserError(f"{name} has values too large for float16. Use --torch_dtype bfloat16.")
                yield name, tensor
                bar.update(sum(copy.numel for copy in copies[name]))


def _widened(name: str, stored: Mapping[str, StoredTensor]) -> Sliceable:
    scales = stored.get(name + SCALES)
    return WidenedBlocks(stored[name], scales, stored[name].shape) if scales else stored[name]


@dataclass
class Rounding:
    """Measures how much of an adapter's update is lost when the merged weights are rounded."""

    update_squares: float = 0.0
    error_squares: float = 0.0
    adapted: int = 0
    moved: int = 0

    def add(self, update: torch.Tensor, kept: torch.Tensor) -> None:
        """Count one slice. `update` is exact, and `kept` is how far the rounded weights moved."""
        update, error = update.flatten(), (kept - update).flatten()
        self.update_squares += update.dot(update).item()
        self.error_squares += error.dot(error).item()
        self.adapted += kept.numel()
        self.moved += int(kept.bool().count_nonzero())

    def report(self, dtype_name: str) -> str:
        if not self.update_squares:
            return "The adapter's update is zero, so the merged model equals its base."
        error = (self.error_squares / self.update_squares) ** 0.5
        report = (
            f"Rounding to {dtype_name} changes the adapter's update by {error:.2%} of its norm, and leaves "
            f"{1 - self.moved / self.adapted:.2%} of the adapted weights as they were."
        )
        if error > NOTICEABLE_ERROR and dtype_name != "float32":
            report += " To keep it, pass --torch_dtype float32, or serve the adapter unmerged."
        return report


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


def merged(base: WeightSource, lora: Lora, factors: WeightFiles, rounding: Rounding) -> WeightSource:
    """Return `base` with the adapter merged in. `rounding` is updated as the result is read.

    `base` must hold unsplit tensors under their checkpoint names.
    """
    tensors = dict(base.tensors)
    for module in lora.modules:
        name = f"{module}.weight"
        a, b = (factors.tensors[lora.factor_name(module, factor)] for factor in "AB")
        tensors[name] = _Merged(tensors[name], a, b, lora.scale, base.dtypes[name], rounding)
    return replace(base, tensors=tensors)
