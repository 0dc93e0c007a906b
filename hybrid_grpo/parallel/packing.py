"""Packs examples into one sequence with no padding between them, and selects a context-parallel rank's part.

Consecutive examples with the same prompt share one copy of it, so a group's prompt is computed once.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import compress, groupby

import torch
from torch import Tensor

from hybrid_grpo.parallel.context_parallel import AttentionPlan, CPPartition, Segment, plan_attention, zigzag_split
from hybrid_grpo.records import Sample, SFTExample

type Example = Sample | SFTExample | RoutedSample
type Span = tuple[Example | None, range]  # positions in an example's prompt and completion, or in the padding
type _SegmentOffset = tuple[int, int]  # a segment, and an offset within it


@dataclass(frozen=True)
class RoutedSample:
    """A sample for router replay: its tokens go to the experts that the sampler chose."""

    prompt_ids: tuple[int, ...]
    ids: tuple[int, ...]
    loss_mask: tuple[bool, ...]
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


def input_tokens(example: Example) -> tuple[int, ...]:
    """Return the completion tokens that the model must read: those before the last token that has a loss."""
    return example.ids[: len(example.ids) - 1 - example.loss_mask[::-1].index(True)]


def pack(
    examples: Sequence[Example], multiple: int, device: torch.device, rank: int = 0, ranks: int = 1
) -> PackedSequence:
    """Pack each prompt once, followed by its completions, and return the part for one of `ranks` CP ranks.

    Every example must have an unmasked token. The parts are equally long, never empty, and padded to a multiple of
    `multiple`.
    """

    def to_tensor(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=device)

    segments, sources, predictors = _build_segments(examples, multiple * ranks)
    partition = zigzag_split(segments, ranks)
    spans: list[Span] = []
    for index, offsets, _ in partition.parts[rank]:
        example, positions = sources[index]
        spans.append((example, positions[offsets.start : offsets.stop]))
    tokens = [token for span in spans for token in _token_ids(*span)]

    targets = [token for example in examples for token in compress(example.ids, example.loss_mask)]
    local_indices = [partition.places[index][offset] - rank * len(tokens) for index, offset in predictors]
    is_own = [0 <= index < len(tokens) for index in local_indices]
    own_predictors = list(compress(local_indices, is_own))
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
        positions=to_tensor([position for _, span in spans for position in span]),
        predictors=to_tensor(own_predictors),
        targets=to_tensor(list(compress(targets, is_own))),
        target_indices=to_tensor(list(compress(range(len(targets)), is_own))),
        sharing_targets=to_tensor(sharing_targets),
        sharing_slots=to_tensor(sharing_slots),
    )


def _find_shared_predictors(predictors: Sequence[int]) -> tuple[list[int], list[int]]:
    """Return the values of the fields `sharing_targets` and `sharing_slots`."""
    shared = (predictor for predictor, uses in Counter(predictors).items() if uses > 1)
    slots = {predictor: slot for slot, predictor in enumerate(shared)}
    targets = [target for target, predictor in enumerate(predictors) if predictor in slots]
    return targets, [slots[predictors[target]] for target in targets]


def _build_segments(
    examples: Sequence[Example], multiple: int
) -> tuple[list[Segment], list[Span], list[_SegmentOffset]]:
    """Return the full sequence's segments, the source of each segment's tokens, and each target's predictor."""
    segments: list[Segment] = []
    sources: list[Span] = []
    predictors: list[_SegmentOffset] = []

    def append(example: Example | None, length: int, parent: int | None = None) -> list[_SegmentOffset]:
        first_position = 0 if parent is None else segments[parent].length
        if length:
            segments.append(Segment(length, parent))
            sources.append((example, range(first_position, first_position + length)))
        return [(len(segments) - 1, offset) for offset in range(length)]

    for _, group in groupby(examples, key=prompt_key):
        members, parent = list(group), len(segments)
        prompt_end = append(members[0], len(members[0].prompt_ids))[-1]
        for example in members:
            predictors += compress(
                [prompt_end, *append(example, len(input_tokens(example)), parent)], example.loss_mask
            )
    length = sum(segment.length for segment in segments)
    append(None, -length % multiple if length else multiple)
    return segments, sources, predictors


def _token_ids(example: Example | None, span: range) -> Sequence[int]:
    return (0,) * len(span) if example is None else (example.prompt_ids + example.ids)[span.start : span.stop]
