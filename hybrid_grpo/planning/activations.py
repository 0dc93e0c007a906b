"""What a forward and backward pass holds on one rank besides its weights, for the worst row that can be packed.

The counts follow `parallel/` tensor by tensor, with a GPU's fused norm and attention. benchmarks/rehearsal.py checks
them against that code.
"""

from dataclasses import dataclass
from math import ceil

import torch

from hybrid_grpo.planning.workload import Arrangement, Workload
from hybrid_grpo.resharding.model_layouts import padded_vocab, pipeline_stages
from hybrid_grpo_kernels.head import default_chunk_tokens


@dataclass(frozen=True)
class Moment:
    activations: int
    head_scratch: int = 0


class Passes:
    """Sizes are in bytes, for one row."""

    def __init__(self, work: Workload, way: Arrangement, stage: int) -> None:
        dims, size = work.dims, work.itemsize
        self._work, self._way = work, way
        self._first, self._last = stage == 0, stage == way.pp - 1
        self._layers = len(pipeline_stages(dims.layers, way.pp)[stage])
        self._in_flight = way.pp - stage  # Megatron's 1F1B schedule
        batch_tokens = work.replica_tokens(way.tp, way.pp)
        self._tokens = tokens = min(max(way.micro_batch_tokens, work.sequence_tokens), batch_tokens)
        self._whole = tokens * dims.hidden * size
        self._hidden = self._whole // way.tp if way.sequence_parallel else self._whole
        self._query = tokens * dims.heads // way.tp * dims.head_dim * size
        self._key = tokens * max(dims.kv_heads // way.tp, 1) * dims.head_dim * size
        self._inner = tokens * dims.intermediate // way.tp * size
        self._vocab_rows = padded_vocab(dims.vocab, way.tp) // way.tp
        # Megatron keeps one buffer, for good, to gather the sequence in.
        self._gathered = self._whole if way.sequence_parallel else 0

    def training(self) -> Moment:
        """The fullest of three moments: the head, the last layer's backward pass, and the embedding's."""
        row = self._layers * (self._hidden if self._way.recompute else self._saved())
        others = (self._in_flight - 1) * row + self._gathered
        layer = self._backward() + (self._saved() if self._way.recompute else 0)
        moments = [Moment(others + row + layer)]
        if self._last:
            moments.append(self._head(others + row))
        if self._first and not self._work.lora:
            gradient = self._vocab_rows * self._work.dims.hidden * self._work.itemsize
            moments.append(Moment(others + gradient + 2 * self._whole))
        return _fullest(moments)

    def forward_only(self) -> Moment:
        layer = Moment(self._gathered + 4 * self._hidden + self._whole + 5 * self._inner)
        return _fullest([layer, self._head(self._gathered)]) if self._last else layer

    def _saved(self) -> int:
        """By one layer, for its backward pass."""
        work, way = self._work, self._way
        # Each completion's attention keeps a copy of its prompt's keys and values.
        prompts = min(self._tokens, work.replica_groups(way.tp, way.pp) * work.prompt_tokens)
        copies = ceil(2 * self._key * work.settings.batch.num_generations * prompts / self._tokens)
        return 4 * self._hidden + 4 * self._query + 4 * self._key + copies + 5 * self._inner

    def _backward(self) -> int:
        """Gradients in flight within one layer."""
        dims = self._work.dims
        weight = 0 if self._work.lora else 2 * dims.intermediate // self._way.tp * dims.hidden * self._work.itemsize
        return max(2 * self._inner + 2 * self._hidden + self._whole, weight)

    def _head(self, held: int) -> Moment:
        chunk = min(self._tokens, default_chunk_tokens(self._vocab_rows, torch.device("cuda")))
        return Moment(held + 2 * self._hidden + 3 * self._whole, 6 * chunk * self._vocab_rows)


def _fullest(moments: list[Moment]) -> Moment:
    return max(moments, key=lambda moment: moment.activations + moment.head_scratch)
