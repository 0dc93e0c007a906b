"""With more TP ranks than KV heads, neighbouring ranks hold copies of a head, and each gets a part of its gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from hybrid_grpo.models.architecture import Architecture, Split
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.resharding.weights import Weights
from hybrid_grpo.runtime.world import COLLECTIVE_TIMEOUT


class KvReplicas:
    def __init__(self, trained: Weights, table: Architecture, grid: Grid) -> None:
        copies = grid.groups.tp.size() // table.dims.kv_heads
        self._group = dist.new_subgroups(copies, timeout=COLLECTIVE_TIMEOUT)[0] if copies > 1 else None
        self._parts: list[tuple[Any, tuple[slice, ...]]] = [
            (trained.tensors[shard.local_name], shard.locate(shard.box).index)
            for tensor in table.tensors
            if tensor.split == Split.KV_HEADS
            for shard in trained.layout.shards[tensor.name]
            if shard.rank == trained.rank
        ]

    @contextmanager
    def summed(self) -> Iterator[None]:
        """Inside the block only the first copy holds the summed gradient, so a norm counts it once; afterwards all do.

        The copies' DP shards cover the same rows, so this holds after the reduce-scatter too.
        """
        if self._group is None or not self._parts:
            yield
            return
        gradients = [parameter.main_grad[index].view(-1) for parameter, index in self._parts]
        total = torch.cat(gradients)
        dist.all_reduce(total, group=self._group)
        sums = list(zip(gradients, total.split([len(gradient) for gradient in gradients]), strict=True))
        for gradient, summed in sums:
            gradient.copy_(summed) if self._group.rank() == 0 else gradient.zero_()
        yield
        for gradient, summed in sums:
            gradient.copy_(summed)
