"""The memory that a forward and backward pass needs on one rank besides the weights, for the largest micro-batch.

The layers report their own activations (`models/blocks.py`). This module adds the pipeline schedule, recomputation,
the embedding and the head.
"""

from dataclasses import dataclass
from math import ceil

import torch

from hybrid_grpo.models.blocks import Activations, PassShape
from hybrid_grpo.planning import hardware
from hybrid_grpo.planning.workload import Candidate, Workload
from hybrid_grpo.resharding.model_layouts import padded_vocab, pipeline_stages
from hybrid_grpo_kernels.tuning import scratch_bytes

PACKED_TOKEN_BYTES = 68  # a token's id, position, indices and the loss's inputs


@dataclass(frozen=True)
class Peak:
    """The bytes in use at one point of a pass."""

    activations: int
    head_scratch: int = 0


class Passes:
    """Estimates the peak memory of the passes on one rank of a pipeline stage, in bytes."""

    def __init__(self, work: Workload, candidate: Candidate, stage: int) -> None:
        spec = work.spec
        self._work, self._candidate = work, candidate
        self._is_first, self._is_last = stage == 0, stage == candidate.pp - 1
        self._in_flight = candidate.pp - stage  # micro-batches, in Megatron's 1F1B schedule
        packed_tokens = min(max(candidate.micro_batch_tokens, work.sequence_tokens), work.replica_tokens(candidate))
        self._tokens = ceil(packed_tokens / candidate.cp)
        completions = work.replica_groups(candidate) * work.settings.batch.num_generations
        self._targets = min(self._tokens, ceil(completions * work.settings.completion_tokens / candidate.cp))
        shape = PassShape(
            tokens=self._tokens,
            completions=min(completions, packed_tokens),
            group_size=work.settings.batch.num_generations,
            prompt_tokens=work.prompt_tokens,
            sequence_tokens=work.sequence_tokens,
            hidden=spec.hidden,
            itemsize=work.itemsize,
            tp=candidate.tp,
            cp=candidate.cp,
            ep=candidate.ep,
            sequence_parallel=candidate.sequence_parallel,
            frozen=work.lora is not None,
            expert_imbalance=hardware.BUSIEST_EXPERT_RANK,
        )
        self._full_hidden, self._hidden = shape.gathered_bytes, shape.hidden_values * work.itemsize
        on_stage = pipeline_stages(len(spec.layers), candidate.pp)[stage]
        self._layers: list[tuple[Activations, int]] = []  # each distinct layer of the stage, and how often it occurs
        lora_stacks = 0  # copies of the adapters, which a pass makes once
        for layer, indices in spec.distinct_layers.items():
            if count := len(set(indices).intersection(on_stage)):
                self._layers.append((layer.activations(shape), count))
                lora_stacks += count * work.lora.stacked_values(layer, spec.hidden, candidate.tp) if work.lora else 0
        self._widened = work.widened_bytes(candidate)
        self._vocab_rows = padded_vocab(spec.vocab, candidate.tp) // candidate.tp
        # Megatron's trainable linear layers gather the sequence in one buffer, which is never freed.
        gather_buffer = self._full_hidden if candidate.sequence_parallel and not work.lora else 0
        # All of a step's micro-batches are packed before the first one runs.
        packed = PACKED_TOKEN_BYTES * work.replica_tokens(candidate) // candidate.cp
        self._throughout = gather_buffer + packed + lora_stacks * work.itemsize

    def training(self) -> Peak:
        """Return the highest of three peaks: the head, a layer's backward pass, and the embedding's backward pass."""
        if self._candidate.recompute:
            micro_batch = sum(count * self._hidden for _, count in self._layers)
            one_layer = max(self._saved(layer) + self._backward(layer) for layer, _ in self._layers)
        else:
            micro_batch = sum(count * self._saved(layer) for layer, count in self._layers)
            one_layer = max(self._backward(layer) for layer, _ in self._layers)
        others = (self._in_flight - 1) * micro_batch + self._throughout
        peaks = [Peak(others + micro_batch + one_layer)]
        if self._is_last:
            peaks.append(self._head(others + micro_batch, gradients=True))
        if self._is_first and not self._work.lora:
            gradient = self._vocab_rows * self._work.spec.hidden * self._work.itemsize
            peaks.append(Peak(others + gradient + 2 * self._full_hidden))
        return _highest(peaks)

    def forward_only(self) -> Peak:
        """Return the peak of a pass that computes no gradients."""
        in_layers = Peak(self._throughout + self._widened + max(layer.forward for layer, _ in self._layers))
        return _highest([in_layers, self._head(self._throughout, gradients=False)]) if self._is_last else in_layers

    def _saved(self, layer: Activations) -> int:
        """Return what one layer saves for its backward pass."""
        lora = self._work.lora
        return layer.saved + (layer.dropout_masks if lora and lora.dropout else 0)

    def _backward(self, layer: Activations) -> int:
        """Return what one layer's backward pass adds. While an FP8 matrix is wide, half of its gradients are alive."""
        return max(layer.backward, layer.backward // 2 + self._widened)

    def _head(self, held: int, gradients: bool) -> Peak:
        """Return the peak in the head.

        To `held`, it adds the final norm's input and output, the completions' hidden states, and their gradient.
        """
        settings, targets = self._work.settings, self._targets
        dtype, backend = getattr(torch, str(settings.model.torch_dtype)), settings.loss.loss_backend
        sizes = targets, self._vocab_rows, self._work.spec.hidden
        scratch = scratch_bytes(*sizes, dtype, torch.device("cuda"), backend, gradients)
        completion_states = self._full_hidden * targets // self._tokens
        return Peak(held + 2 * self._hidden + (2 if gradients else 1) * completion_states, scratch)


def _highest(peaks: list[Peak]) -> Peak:
    return max(peaks, key=lambda peak: peak.activations + peak.head_scratch)
