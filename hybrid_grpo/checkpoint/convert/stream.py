"""Stored weights, and the same weights in another layout a tensor at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from math import prod

import torch
from tqdm import tqdm

from hybrid_grpo.resharding.executor import Sliceable, Transfer
from hybrid_grpo.resharding.files import WeightFiles
from hybrid_grpo.resharding.layout import Layout
from hybrid_grpo.resharding.plan import Copy, plan
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.world import World

RANK = 0  # the only one
BUCKET_BYTES = 2**23  # read at a time; a merge needs several temporaries of this size


@dataclass(frozen=True)
class Source:
    layout: Layout
    tensors: Mapping[str, Sliceable]  # by local name
    dtypes: Mapping[str, torch.dtype]  # in which each is to be written, by checkpoint name

    @classmethod
    def of(cls, files: WeightFiles) -> "Source":
        return cls(files.layout, files.tensors, {name: tensor.dtype for name, tensor in files.tensors.items()})

    def cast(self, dtype: torch.dtype | None) -> "Source":
        return replace(self, dtypes=dict.fromkeys(self.dtypes, dtype)) if dtype else self

    @property
    def total_bytes(self) -> int:
        return sum(prod(shape) * self.dtypes[name].itemsize for name, shape in self.layout.shapes.items())

    def stream(self, target: Layout) -> Iterator[tuple[str, torch.Tensor]]:
        """Each of the target's local tensors in turn, with zeros as padding."""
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
