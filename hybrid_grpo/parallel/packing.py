"""Completions, packed into one row of tokens with no padding between them, and a rank's part of that row."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import compress, groupby

import torch
from torch import Tensor

from hybrid_grpo.parallel.context_parallel import AttentionPlan, Segment, plan_attention, zigzag_split
from hybrid_grpo.records import Sample, SFTExample

type Example = Sample | SFTExample | Routed
type Span = tuple[Example | None, range]  # positions in an example's prompt and completion, or in the padding
type _Place = tuple[int, int]  # a segment, and an offset within it


@dataclass(frozen=True)
class Routed:
    """A sample whose tokens go to the experts that the sampler chose."""

    prompt_ids: tuple[int, ...]
    ids: tuple[int, ...]
    loss_mask: tuple[bool, ...]
    routes: memoryview
    prompt_routes: bytes


@dataclass(frozen=True)
class PackedRow:
    """One context-parallel rank's part of a row, which on a single rank is all of it."""

    length: int  # of the whole row
    target_count: int  # the whole row's unmasked completion tokens
    spans: tuple[Span, ...]  # where the part's tokens come from, in order
    pattern: AttentionPlan
    tokens: Tensor  # [part]
    positions: Tensor  # [part], within each token's own sequence
    predictors: Tensor  # [own targets], the index in the part of the hidden state that predicts each
    targets: Tensor  # [own targets]
    target_indices: Tensor  # [own targets], among the whole row's
    sharing_targets: Tensor  # the own targets whose predictor, a prompt's last token, predicts other targets too
    sharing_slots: Tensor  # for each of them, a number under their count that is equal where the predictor is

    def laid_out(self, values: Callable[[Example], Tensor], padding: Tensor) -> Tensor:
        """[part, ...], on `padding`'s device, which is one token's value.

        `values` has an entry for each token of an example's prompt and then of its `inputs`; more are ignored. A shared
        prompt takes its first example's.
        """
        runs = [
            padding.expand(len(span), *padding.shape) if example is None else values(example)[span.start : span.stop]
            for example, span in self.spans
        ]
        return torch.cat([run.to(padding) for run in runs])


def prompt_of(example: Example) -> Hashable:
    """Neighbours for which this is equal share one copy of their prompt."""
    return example.prompt_ids, example.prompt_routes if isinstance(example, Routed) else None


def inputs(example: Example) -> tuple[int, ...]:
    """The tokens after the prompt that a row needs: those before the last that has a loss, which is a target only."""
    return example.ids[: len(example.ids) - 1 - example.loss_mask[::-1].index(True)]


def pack(examples: Sequence[Example], multiple: int, device: torch.device, rank: int = 0, ranks: int = 1) -> PackedRow:
    """Each prompt once, then its completions, which must each have an unmasked token.

    The parts are equally long, and never empty. Their length divides by `multiple`.
    """
    segments, sources, predictors = _segments(examples, multiple * ranks)
    dealt, length = zigzag_split(segments, ranks), sum(segment.length for segment in segments)
    spans = tuple(
        (sources[index][0], sources[index][1][offsets.start : offsets.stop]) for index, offsets, _ in dealt.parts[rank]
    )
    tokens = [token for span in spans for token in _ids(*span)]
    places = [dealt.places[index][offset] - rank * len(tokens) for index, offset in predictors]
    is_own = [0 <= place < len(tokens) for place in places]
    targets = [token for example in examples for token in compress(example.ids, example.loss_mask)]
    positions = [position for _, span in spans for position in span]
    own = [list(compress(values, is_own)) for values in (places, targets, range(len(targets)))]
    columns = tokens, positions, *own, *_sharing(own[0])
    tensors = (torch.tensor(values, dtype=torch.int64, device=device) for values in columns)
    return PackedRow(length, len(targets), spans, plan_attention(segments, dealt, rank, device), *tensors)


def _sharing(predictors: Sequence[int]) -> tuple[list[int], list[int]]:
    """Returns a row's `sharing_targets` and `sharing_slots`."""
    shared = (predictor for predictor, uses in Counter(predictors).items() if uses > 1)
    slots = {predictor: slot for slot, predictor in enumerate(shared)}
    targets = [target for target, predictor in enumerate(predictors) if predictor in slots]
    return targets, [slots[predictors[target]] for target in targets]


def _segments(examples: Sequence[Example], multiple: int) -> tuple[list[Segment], list[Span], list[_Place]]:
    """The whole row's, with what each holds, and the tokens whose hidden states predict the targets."""
    segments: list[Segment] = []
    sources: list[Span] = []
    predictors: list[_Place] = []

    def append(example: Example | None, length: int, parent: int | None = None) -> list[_Place]:
        first_position = 0 if parent is None else segments[parent].length
        if length:
            segments.append(Segment(length, parent))
            sources.append((example, range(first_position, first_position + length)))
        return [(len(segments) - 1, offset) for offset in range(length)]

    for _, group in groupby(examples, key=prompt_of):
        members, parent = list(group), len(segments)
        prompt_end = append(members[0], len(members[0].prompt_ids))[-1]
        for example in members:
            predictors += compress([prompt_end, *append(example, len(inputs(example)), parent)], example.loss_mask)
    length = sum(segment.length for segment in segments)
    append(None, -length % multiple if length else multiple)
    return segments, sources, predictors


def _ids(example: Example | None, span: range) -> Sequence[int]:
    return (0,) * len(span) if example is None else (example.prompt_ids + example.ids)[span.start : span.stop]
