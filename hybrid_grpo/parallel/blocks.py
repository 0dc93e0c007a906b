"""What a rank's tokens attend to, as blocks of the score matrix. One launch of a kernel takes many blocks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain

import torch
from torch import Tensor

from hybrid_grpo.parallel.segments import Deal, Segment

type _Block = tuple[Sequence[int], Sequence[int]]  # queries in the rank's part, and keys in the gathered row


@dataclass(frozen=True)
class Blocks:
    """The nth run of queries sees the nth run of keys. No run is empty."""

    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    query_edges: Tensor  # [blocks + 1], int32
    key_edges: Tensor
    is_causal: bool  # then the blocks are square, and it can't matter which corner a kernel aligns its mask to

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], is_causal: bool, device: torch.device) -> "Blocks":
        query_edges, key_edges = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device) for lengths in (queries, keys)
        )
        return cls(queries, keys, query_edges, key_edges, is_causal)


@dataclass(frozen=True)
class Launch:
    """No query and no key is in it twice: so it copies no more than the row, and its gradients add in a fixed order."""

    queries: Tensor  # indices into the rank's part
    keys: Tensor  # indices into the gathered row
    blocks: Blocks


@dataclass(frozen=True)
class Pattern:
    diagonal: Blocks  # each of the rank's pieces with itself, in place
    below: tuple[Launch, ...]  # the prompts; on several ranks, also what precedes the early and the late pieces


def pattern(segments: Sequence[Segment], dealt: Deal, rank: int, device: torch.device) -> Pattern:
    children: dict[int, list[int]] = defaultdict(list)
    preceding: tuple[list[_Block], list[_Block]] = [], []
    start = 0
    for index, offsets, is_late in dealt.parts[rank]:
        queries = range(start, start := start + len(offsets))
        if (parent := segments[index].parent) is not None:
            children[parent] += queries
        if offsets.start:
            preceding[is_late].append((queries, dealt.places[index][: offsets.start]))
    prompts: list[_Block] = [(queries, dealt.places[parent]) for parent, queries in children.items()]
    lengths = [len(piece.offsets) for piece in dealt.parts[rank]]
    below = tuple(_launch(blocks, device) for blocks in (prompts, *preceding) if blocks)
    return Pattern(Blocks.of(lengths, lengths, True, device), below)


def _launch(blocks: Sequence[_Block], device: torch.device) -> Launch:
    sides = list(zip(*blocks, strict=True))
    queries, keys = (torch.tensor(list(chain(*runs)), dtype=torch.int64, device=device) for runs in sides)
    query_lengths, key_lengths = ([len(run) for run in runs] for runs in sides)
    return Launch(queries, keys, Blocks.of(query_lengths, key_lengths, False, device))
