"""What a forward and backward pass holds on one rank besides its weights, for the worst row that can be packed.

The counts follow `parallel/` tensor by tensor, with a GPU's fused norm and attention. benchmarks/rehearsal.py checks
them against that code.
"""

from dataclasses import dataclass
from math import ceil

import torch

from hybrid_grpo.models.spec import Experts
from hybrid_grpo.planning import hardware
from hybrid_grpo.planning.workload import Candidate, Workload
from hybrid_grpo.resharding.model_layouts import padded_vocab, pipeline_stages
from hybrid_grpo_kernels.tuning import scratch_bytes

ROUTER_BYTES = 10  # for each token and expert: the logit and the weight in float32, and the choice twice


@dataclass(frozen=True)
class MlpBytes:
    saved: int  # for the backward pass
    masks: int  # saved too, where its adapters have dropout
    forward: int  # at the fullest moment of a pass that saves nothing
    backward: int  # gradients in flight


def dense_mlp(work: Workload, way: Candidate, tokens: int) -> MlpBytes:
    inputs = tokens * work.dims.hidden // (way.tp if way.sequence_parallel else 1)
    values = tokens * work.dims.intermediate // way.tp
    inner = values * work.itemsize
    held = 3 * inner  # gate, up and their product
    return MlpBytes(held, inputs + values, held, 2 * inner)


def mixture(work: Workload, way: Candidate, tokens: int, experts: Experts) -> MlpBytes:
    """A rank routes its own tokens, and computes those that are sent to its experts."""
    own = tokens // way.tp
    rows = int(own * experts.per_token * (hardware.BUSIEST_EXPERT_RANK if way.ep > 1 else 1))
    wide, inner = (rows * width * work.itemsize for width in (work.dims.hidden, experts.intermediate))
    router = own * experts.count * ROUTER_BYTES
    # A frozen stack needs no input. Gate and up, the activation and its product with up are always kept.
    saved = router + (4 * inner if work.lora else wide + 5 * inner)
    stack = experts.count // way.ep * 2 * experts.intermediate * work.dims.hidden * work.itemsize
    # Rows are copied as they are sorted for the ranks, sent, and sorted for the experts; and so on their way back.
    moving = (4 if way.ep > 1 else 3) * wide
    return MlpBytes(saved, 0, router + moving + 4 * inner, moving if work.lora else max(moving, 2 * stack))


@dataclass(frozen=True)
class Moment:
    activations: int
    head_scratch: int = 0


class Passes:
    """Sizes are in bytes, for this rank's part of one row."""

    def __init__(self, work: Workload, way: Candidate, stage: int) -> None:
        dims, size = work.dims, work.itemsize
        self._work, self._way = work, way
        self._first, self._last = stage == 0, stage == way.pp - 1
        self._layers = len(pipeline_stages(dims.layers, way.pp)[stage])
        self._in_flight = way.pp - stage  # Megatron's 1F1B schedule
        row = min(max(way.micro_batch_tokens, work.sequence_tokens), work.replica_tokens(way))
        self._tokens = tokens = ceil(row / way.cp)
        completions = work.replica_groups(way) * work.settings.batch.num_generations
        self._targets = min(tokens, ceil(completions * work.settings.completion_tokens / way.cp))
        self._whole = tokens * dims.hidden * size
        self._hidden = self._whole // way.tp if way.sequence_parallel else self._whole
        self._query = tokens * dims.heads // way.tp * dims.head_dim * size
        self._key = tokens * max(dims.kv_heads // way.tp, 1) * dims.head_dim * size
        self._mlp = mixture(work, way, tokens, dims.experts) if dims.experts else dense_mlp(work, way, tokens)
        self._vocab_rows = padded_vocab(dims.vocab, way.tp) // way.tp
        # Megatron's trainable linears gather the sequence in one buffer, which it keeps for good.
        self._gathered = self._whole if way.sequence_parallel and not work.lora else 0

    def training(self) -> Moment:
        """The fullest of three moments: the head, the last layer's backward pass, and the embedding's."""
        row = self._layers * (self._hidden if self._way.recompute else self._saved())
        others = (self._in_flight - 1) * row + self._gathered
        layer = self._backward() + (self._saved() if self._way.recompute else 0)
        moments = [Moment(others + row + layer)]
        if self._last:
            moments.append(self._head(others + row, gradients=True))
        if self._first and not self._work.lora:
            gradient = self._vocab_rows * self._work.dims.hidden * self._work.itemsize
            moments.append(Moment(others + gradient + 2 * self._whole))
        return _fullest(moments)

    def forward_only(self) -> Moment:
        attending = 8 * self._query + 4 * self._way.cp * self._key  # the output is joined in float32
        layer = Moment(self._gathered + 4 * self._hidden + max(self._whole + self._mlp.forward, attending))
        return _fullest([layer, self._head(self._gathered, gradients=False)]) if self._last else layer

    def _saved(self) -> int:
        """By one layer, for its backward pass."""
        work = self._work
        norms = 4 * self._hidden  # two inputs and two outputs
        masks = (self._hidden + self._query) // work.itemsize + self._mlp.masks
        return norms + self._attention() + self._mlp.saved + (masks if work.lora and work.lora.dropout else 0)

    def _attention(self) -> int:
        work, query, key = self._work, self._query, self._key
        projected = query + 2 * key + (query + key if work.normalises_heads else 0)
        return projected + query + key + query  # those two again when rotated, and the output

    def _backward(self) -> int:
        """What one layer needs beyond what it has saved. By the attention's turn, the MLP's is free again."""
        # The whole row's keys and values: gathered, selected and their gradients. Inside, the kernel has the keys' and
        # values' gradients for every query head, and the queries' in float32.
        attending = 8 * self._query + self._way.cp * (10 * self._key + 2 * self._query)
        if self._way.cp > 1:  # the gradients' sums are float32
            attending += self._query + 2 * self._way.cp * self._key
        return 2 * self._hidden + max(self._whole + self._mlp.backward, attending - self._mlp.saved)

    def _head(self, held: int, gradients: bool) -> Moment:
        """Beside the last norm's input and output: the completions' hidden states, and their gradient."""
        settings, targets = self._work.settings, self._targets
        dtype, backend = getattr(torch, str(settings.model.torch_dtype)), settings.loss.loss_backend
        sizes = targets, self._vocab_rows, self._work.dims.hidden
        scratch = scratch_bytes(*sizes, dtype, torch.device("cuda"), backend, gradients)
        predicting = self._whole * targets // self._tokens
        return Moment(held + 2 * self._hidden + (1 + gradients) * predicting, scratch)


def _fullest(moments: list[Moment]) -> Moment:
    return max(moments, key=lambda moment: moment.activations + moment.head_scratch)
