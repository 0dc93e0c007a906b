"""Splits a packed sequence over the context-parallel ranks, and plans each rank's attention calls."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, starmap
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of a row. Each sees its parent segment whole, and its own segment up to itself."""

    length: int
    parent: int | None = None  # index of a segment that has no parent itself


class CPChunk(NamedTuple):
    segment: int
    offsets: range  # within the segment; never empty
    is_second_chunk: bool  # the second of a rank's two pieces of that segment


@dataclass(frozen=True)
class CPPartition:
    """The ranks' parts are equally long. One after the other they make the gathered row."""

    parts: Sequence[Sequence[CPChunk]]
    places: Sequence[Sequence[int]]  # for each segment, where its tokens are in the gathered row


def zigzag_split(segments: Sequence[Segment], ranks: int) -> CPPartition:
    """Each segment is dealt to the ranks and back, so that all get equally much of its tokens and of its attention.

    The row's length must divide by `ranks`.
    """
    parts: list[list[CPChunk]] = [[] for _ in range(ranks)]
    dealt = 0
    for index, segment in enumerate(segments):
        each, spare = divmod(segment.length, ranks)
        counts = [each + ((rank - dealt) % ranks < spare) for rank in range(ranks)]  # spare tokens go round
        early = [count // 2 for count in counts] if ranks > 1 else counts
        late = [count - first for count, first in zip(counts, early, strict=True)]
        for turn, offsets in enumerate(starmap(range, pairwise(accumulate([0, *early, *reversed(late)])))):
            if offsets:
                parts[min(turn, 2 * ranks - 1 - turn)].append(CPChunk(index, offsets, turn >= ranks))
        dealt += segment.length
    places, start = [[0] * segment.length for segment in segments], 0
    for part in parts:
        for index, offsets, _ in part:
            places[index][offsets.start : offsets.stop] = range(start, start + len(offsets))
            start += len(offsets)
    return CPPartition(parts, places)


type _Block = tuple[Sequence[int], Sequence[int]]  # queries in the rank's part, and keys in the gathered row


@dataclass(frozen=True)
class Blocks:
    """The nth run of queries sees the nth run of keys. No run is empty."""

    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    cu_seqlens_q: Tensor  # [blocks + 1], int32
    cu_seqlens_k: Tensor
    is_causal: bool  # then the blocks are square, and it can't matter which corner a kernel aligns its mask to

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], is_causal: bool, device: torch.device) -> "Blocks":
        cu_seqlens_q, cu_seqlens_k = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device) for lengths in (queries, keys)
        )
        return cls(queries, keys, cu_seqlens_q, cu_seqlens_k, is_causal)


@dataclass(frozen=True)
class VarlenCall:
    """No query and no key is in it twice: so it copies no more than the row, and its gradients add in a fixed order."""

    queries: Tensor  # indices into the rank's part
    keys: Tensor  # indices into the gathered row
    blocks: Blocks


@dataclass(frozen=True)
class AttentionPlan:
    diagonal: Blocks  # each of the rank's pieces with itself, in place
    below: tuple[VarlenCall, ...]  # the prompts; on several ranks, also what precedes the early and the late pieces


def plan_attention(segments: Sequence[Segment], dealt: CPPartition, rank: int, device: torch.device) -> AttentionPlan:
    children: dict[int, list[int]] = defaultdict(list)
    preceding: tuple[list[_Block], list[_Block]] = [], []
    start = 0
    for index, offsets, is_second_chunk in dealt.parts[rank]:
        queries = range(start, start := start + len(offsets))
        if (parent := segments[index].parent) is not None:
            children[parent] += queries
        if offsets.start:
            preceding[is_second_chunk].append((queries, dealt.places[index][: offsets.start]))
    prompts: list[_Block] = [(queries, dealt.places[parent]) for parent, queries in children.items()]
    lengths = [len(piece.offsets) for piece in dealt.parts[rank]]
    below = tuple(_launch(blocks, device) for blocks in (prompts, *preceding) if blocks)
    return AttentionPlan(Blocks.of(lengths, lengths, True, device), below)


def _launch(blocks: Sequence[_Block], device: torch.device) -> VarlenCall:
    sides = list(zip(*blocks, strict=True))
    queries, keys = (torch.tensor(list(chain(*runs)), dtype=torch.int64, device=device) for runs in sides)
    query_lengths, key_lengths = ([len(run) for run in runs] for runs in sides)
    return VarlenCall(queries, keys, Blocks.of(query_lengths, key_lengths, False, device))
