"""Completions, packed into one row of tokens with no padding between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, groupby

import torch
from torch import Tensor

from hybrid_grpo.runtime.records import Demonstration, Sample

type Example = Sample | Demonstration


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
    predictors: Tensor  # [unmasked completion tokens], the index of the hidden state that predicts each
    targets: Tensor  # [unmasked completion tokens]


def inputs(example: Example) -> tuple[int, ...]:
    """The tokens after the prompt that a row needs: those before the last that has a loss, which is a target only."""
    return example.ids[: len(example.ids) - 1 - example.loss_mask[::-1].index(True)]


def pack(examples: Sequence[Example], multiple: int, device: torch.device) -> PackedRow:
    """Each prompt once, then its completions, which must each have an unmasked token.

    The row is never empty, and its length divides by `multiple`.
    """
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

    for prompt_ids, members in groupby(examples, key=lambda example: example.prompt_ids):
        parent = len(segments)
        prompt_end = append(prompt_ids)[-1]
        for example in members:
            predictors += compress([prompt_end, *append(inputs(example), parent)], example.loss_mask)
    append([0] * (-len(tokens) % multiple if tokens else multiple))
    targets = [token for example in examples for token in compress(example.ids, example.loss_mask)]
    columns = (tokens, positions, predictors, targets)
    return PackedRow(tuple(segments), *(torch.tensor(values, dtype=torch.int64, device=device) for values in columns))
