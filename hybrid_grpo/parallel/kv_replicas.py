"""With more TP ranks than KV heads, neighbouring ranks hold copies of a head, and each gets a part of its gradient."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from hybrid_grpo.models.architecture import Dimensions
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.model import PackedGPT
from hybrid_grpo.runtime.world import COLLECTIVE_TIMEOUT


class KvReplicas:
    def __init__(self, model: PackedGPT, dims: Dimensions, grid: Grid) -> None:
        copies = grid.groups.tp.size() // dims.kv_heads
        self._group = dist.new_subgroups(copies, timeout=COLLECTIVE_TIMEOUT)[0] if copies > 1 else None
        self._rows = 2 * dims.head_dim  # one key head and one value head, at the end of [q | k | v]
        self._parameters = [p for layer in model.decoder.layers for p in layer.self_attention.linear_qkv.parameters()]

    @contextmanager
    def summed(self) -> Iterator[None]:
        """Inside the block only the first copy holds the summed gradient, so a norm counts it once; afterwards all do.

        The copies' DP shards cover the same rows, so this holds after the reduce-scatter too.
        """
        if self._group is None:
            yield
            return
        gradients = [parameter.main_grad[-self._rows :].view(-1) for parameter in self._parameters]
        total = torch.cat(gradients)
        dist.all_reduce(total, group=self._group)
        sums = list(zip(gradients, total.split([len(gradient) for gradient in gradients]), strict=True))
        for gradient, summed in sums:
            gradient.copy_(summed) if self._group.rank() == 0 else gradient.zero_()
        yield
        for gradient, summed in sums:
            gradient.copy_(summed)
