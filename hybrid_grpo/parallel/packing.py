"""Packs examples into one sequence with no padding between them, and selects a context-parallel rank's part.

Consecutive examples with the same prompt share one copy of it, so a group's prompt is computed once.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid_grpo.parallel.context_parallel import AttentionPlan, CPPartition, Segment, plan_attention, zigzag_split
from hybrid_grpo.records import Sample, SFTExample

type Example = Sample | SFTExample | RoutedSample
type Span = tuple[Example | None, range]  # positions in an example's prompt and completion, or in the padding


class _Targets(NamedTuple):
    """The targets of one example."""

    offsets: np.ndarray  # within the completion
    prompt_segment: int
    segment: int | None  # None if the only target is the completion's first token


@dataclass(frozen=True)
class RoutedSample:
    """A sample for router replay: its tokens go to the experts that the sampler chose."""

    prompt_ids: tuple[int, ...]
    ids: Sequence[int]
    loss_mask: Sequence[bool]
    routes: memoryview
    prompt_routes: bytes


@dataclass(frozen=True)
class PackedSequence:
    """One context-parallel rank's part of a packed sequence. Without context parallelism, that is the full sequence.

    A target is a completion token that has a loss. Its predictor is the token whose hidden state predicts it.
    """

    length: int  # of the full sequence
    target_count: int  # of the full sequence
    spans: tuple[Span, ...]  # where the part's tokens come from, in order
    segments: tuple[Segment, ...]  # of the full sequence
    partition: CPPartition
    cp_rank: int
    attention_plan: AttentionPlan  # without a sliding window
    tokens: Tensor  # [part]
    positions: Tensor  # [part], within each token's own sequence
    predictors: Tensor  # [own targets], the index of each target's predictor in this part
    targets: Tensor  # [own targets]
    target_indices: Tensor  # [own targets], the index of each target among the full sequence's targets
    sharing_targets: Tensor  # indices of the own targets that share their predictor, a prompt's last token
    sharing_slots: Tensor  # for each of these, which shared predictor it has, numbered from 0

    def pack_values(self, values: Callable[[Example], Tensor], padding: Tensor) -> Tensor:
        """Arrange per-token values like this part's tokens, as [part, ...] on the device of `padding`.

        `values(example)` has an entry for each token of the prompt and then for each input token; further entries are
        ignored. A shared prompt takes the values of its first example. `padding` is the value for one padding token.
        """
        runs = [
            padding.expand(len(span), *padding.shape) if example is None else values(example)[span.start : span.stop]
            for example, span in self.spans
        ]
        return torch.cat([run.to(padding) for run in runs])


def prompt_key(example: Example) -> Hashable:
    """Return a key that is equal for examples that can share one copy of their prompt."""
    return example.prompt_ids, example.prompt_routes if isinstance(example, RoutedSample) else None


def pack(
    examples: Sequence[Example], multiple: int, device: torch.device, rank: int = 0, ranks: int = 1
) -> PackedSequence:
    """Pack each prompt once, followed by its completions, and return the part for one of `ranks` CP ranks.

    Every example must have an unmasked token. The parts are equally long, never empty, and padded to a multiple of
    `multiple`.
    """

    def to_tensor(values: np.ndarray) -> Tensor:
        return torch.tensor(values.astype(np.int64, copy=False), device=device)

    segments, sources, all_targets = _build_segments(examples, multiple * ranks)
    partition = zigzag_split(segments, ranks)
    spans: list[Span] = []
    for index, offsets, _ in partition.parts[rank]:
        example, positions = sources[index]
        spans.append((example, positions[offsets.start : offsets.stop]))
    tokens = _join([_token_ids(*span) for span in spans])

    targets = _join([np.asarray(each.ids)[own.offsets] for each, own in zip(examples, all_targets, strict=True)])
    local_indices = _join([_place_predictors(each, partition) for each in all_targets]) - rank * len(tokens)
    own_targets = np.flatnonzero((local_indices >= 0) & (local_indices < len(tokens)))
    own_predictors = local_indices[own_targets]
    sharing_targets, sharing_slots = _find_shared_predictors(own_predictors)
    return PackedSequence(
        length=sum(segment.length for segment in segments),
        target_count=len(targets),
        spans=tuple(spans),
        segments=tuple(segments),
        partition=partition,
        cp_rank=rank,
        attention_plan=plan_attention(segments, partition, rank, device),
        tokens=to_tensor(tokens),
        positions=to_tensor(_join([np.arange(span.start, span.stop) for _, span in spans])),
        predictors=to_tensor(own_predictors),
        targets=to_tensor(targets[own_targets]),
        target_indices=to_tensor(own_targets),
        sharing_targets=to_tensor(sharing_targets),
        sharing_slots=to_tensor(sharing_slots),
    )


def _find_shared_predictors(predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of the fields `sharing_targets` and `sharing_slots`."""
    targets = np.flatnonzero(np.bincount(predictors)[predictors] > 1)
    return targets, np.unique(predictors[targets], return_inverse=True)[1]


def _build_segments(examples: Sequence[Example], multiple: int) -> tuple[list[Segment], list[Span], list[_Targets]]:
    """Return the full sequence's segments, the source of each segment's tokens, and each example's targets."""
    segments: list[Segment] = []
    sources: list[Span] = []
    targets: list[_Targets] = []

    def append(example: Example | None, length: int, parent: int | None = None) -> int | None:
        if not length:
            return None
        first_position = 0 if parent is None else segments[parent].length
        segments.append(Segment(length, parent))
        sources.append((example, range(first_position, first_position + length)))
        return len(segments) - 1

    for _, group in groupby(examples, key=prompt_key):
        members, parent = list(group), len(segments)
        append(members[0], len(members[0].prompt_ids))
        for example in members:
            offsets = np.flatnonzero(example.loss_mask)
            # The model reads only the tokens before the last target.
            targets.append(_Targets(offsets, parent, append(example, int(offsets[-1]), parent)))
    length = sum(segment.length for segment in segments)
    append(None, -length % multiple if length else multiple)
    return segments, sources, targets


def _place_predictors(targets: _Targets, partition: CPPartition) -> np.ndarray:
    """Return the index of each target's predictor in the gathered sequence."""
    prompt_end = partition.places[targets.prompt_segment][-1:]
    if targets.segment is None:
        return prompt_end
    return np.concatenate([prompt_end, partition.places[targets.segment]])[targets.offsets]


def _token_ids(example: Example | None, span: range) -> np.ndarray:
    """A span lies either in the prompt or in the completion."""
    if example is None:
        return np.zeros(len(span), np.int64)
    if (start := span.start - len(example.prompt_ids)) < 0:
        return np.array(example.prompt_ids[span.start : span.stop])
    return np.asarray(example.ids)[start : start + len(span)]


def _join(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *parts])
