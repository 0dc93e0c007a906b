"""Completions, packed into one row of tokens with no padding between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from hybrid_grpo.runtime.records import Sample


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of a row. Each sees its parent segment whole, and its own segment up to itself."""

    length: int
    parent: int | None = None  # index of a segment that has no parent itself


@dataclass(frozen=True)
class PackedRow:
    segments: tuple[Segment, ...]
    tokens: Tensor  # [row]
    positions: Tensor  # [row], within each token's own sequence
    predictors: Tensor  # [completion tokens], the index of the hidden state that predicts each
    targets: Tensor  # [completion tokens]


def pack(samples: Sequence[Sample], multiple: int, device: torch.device) -> PackedRow:
    """Each group's prompt once, then its completions. The row is never empty, and its length divides by `multiple`."""
    segments: list[Segment] = []
    tokens: list[int] = []
    positions: list[int] = []
    predictors: list[int] = []

    def append(ids: Sequence[int], parent: int | None = None) -> range:
        first_position = 0 if parent is None else segments[parent].length
        if ids:
            segments.append(Segment(len(ids), parent))
            tokens.extend(ids)
            positions.extend(range(first_position, first_position + len(ids)))
        return range(len(tokens) - len(ids), len(tokens))

    for (_, prompt_ids), members in groupby(samples, key=lambda sample: (sample.group, sample.prompt.ids)):
        parent = len(segments)
        prompt_end = append(prompt_ids)[-1]
        for sample in members:
            # The last token predicts nothing, so it is a target only.
            predictors += [prompt_end, *append(sample.completion.ids[:-1], parent)]
    append([0] * (-len(tokens) % multiple if tokens else multiple))
    targets = [token for sample in samples for token in sample.completion.ids]
    columns = (tokens, positions, predictors, targets)
    return PackedRow(tuple(segments), *(torch.tensor(values, dtype=torch.int64, device=device) for values in columns))
