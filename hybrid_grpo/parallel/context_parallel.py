"""Splits a packed sequence over the context-parallel ranks, and plans each rank's attention calls."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

type _Block = tuple[np.ndarray, np.ndarray]  # queries in the rank's part, and keys in the gathered sequence


@dataclass(frozen=True)
class Segment:
    """A prompt, a completion or padding. Its tokens attend to all of the parent segment, and causally to their own."""

    length: int
    parent: int | None = None  # index of a segment that has no parent itself


class CPChunk(NamedTuple):
    segment: int
    offsets: range  # within the segment; never empty
    is_second_chunk: bool  # the zigzag split gives a rank up to two chunks of each segment


@dataclass(frozen=True)
class CPPartition:
    """Each CP rank's chunks. The parts are equally long; concatenated in rank order they are the gathered sequence."""

    parts: Sequence[Sequence[CPChunk]]
    places: Sequence[np.ndarray]  # for each segment, the indices of its tokens in the gathered sequence


def zigzag_split(segments: Sequence[Segment], ranks: int) -> CPPartition:
    """Zigzag-split each segment over the CP ranks, to balance both tokens and attention FLOPs.

    A segment is cut into `2 * ranks` chunks, and rank r gets chunk r from the start and chunk r from the end. The total
    length must be divisible by `ranks`.
    """
    parts: list[list[CPChunk]] = [[] for _ in range(ranks)]
    assigned = 0
    for index, segment in enumerate(segments):
        per_rank, remainder = divmod(segment.length, ranks)
        # The remainders go round-robin, continuing where the previous segment's stopped.
        counts = [per_rank + ((rank - assigned) % ranks < remainder) for rank in range(ranks)]
        first_sizes = [count // 2 for count in counts] if ranks > 1 else counts
        second_sizes = [count - first for count, first in zip(counts, first_sizes, strict=True)]
        boundaries = accumulate([0, *first_sizes, *reversed(second_sizes)])
        for chunk, (start, stop) in enumerate(pairwise(boundaries)):
            if start < stop:
                rank = min(chunk, 2 * ranks - 1 - chunk)
                parts[rank].append(CPChunk(index, range(start, stop), is_second_chunk=chunk >= ranks))
        assigned += segment.length
    places, start = [np.empty(segment.length, np.int32) for segment in segments], 0
    for part in parts:
        for index, offsets, _ in part:
            places[index][offsets.start : offsets.stop] = np.arange(start, start + len(offsets))
            start += len(offsets)
    return CPPartition(parts, places)


@dataclass(frozen=True)
class VarlenBlocks:
    """The sequence boundaries of a varlen attention call: the nth run of queries attends to the nth run of keys.

    No run is empty.
    """

    query_lengths: Sequence[int]
    key_lengths: Sequence[int]
    cu_seqlens_q: Tensor  # [blocks + 1], int32
    cu_seqlens_k: Tensor
    is_causal: bool  # causal blocks are square, so it doesn't matter to which corner a kernel aligns its mask

    @classmethod
    def of(cls, queries: Sequence[int], keys: Sequence[int], is_causal: bool, device: torch.device) -> "VarlenBlocks":
        cu_seqlens_q, cu_seqlens_k = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device) for lengths in (queries, keys)
        )
        return cls(queries, keys, cu_seqlens_q, cu_seqlens_k, is_causal)


@dataclass(frozen=True)
class VarlenCall:
    """One varlen attention call on selected queries and keys.

    No query occurs twice. Without a sliding window no key does either, so the gradients add in a fixed order.
    """

    queries: Tensor  # indices into the rank's part
    keys: Tensor  # indices into the gathered sequence
    blocks: VarlenBlocks


@dataclass(frozen=True)
class AttentionPlan:
    """One rank's attention, as calls whose results are merged by their log-sum-exp."""

    causal: VarlenBlocks  # each of the rank's chunks attends to itself, which needs no copy
    prefix: tuple[VarlenCall, ...]  # attention to the prompts and, with CP, to a segment's earlier chunks
    repeats_keys: bool = False


def plan_attention(
    segments: Sequence[Segment], partition: CPPartition, rank: int, device: torch.device
) -> AttentionPlan:
    """Build the attention calls for one rank's part of a packed sequence."""
    queries_by_parent: dict[int, list[np.ndarray]] = defaultdict(list)
    preceding: tuple[list[_Block], list[_Block]] = [], []  # for first chunks, and for second chunks
    start = 0
    for index, offsets, is_second_chunk in partition.parts[rank]:
        queries = np.arange(start, start + len(offsets))
        start += len(offsets)
        if (parent := segments[index].parent) is not None:
            queries_by_parent[parent].append(queries)
        if offsets.start:
            preceding[is_second_chunk].append((queries, partition.places[index][: offsets.start]))
    prompts = [(np.concatenate(runs), partition.places[parent]) for parent, runs in queries_by_parent.items()]
    lengths = [len(chunk.offsets) for chunk in partition.parts[rank]]
    prefix_calls = tuple(_make_call(blocks, device) for blocks in (prompts, *preceding) if blocks)
    return AttentionPlan(VarlenBlocks.of(lengths, lengths, True, device), prefix_calls)


def plan_window_attention(
    segments: Sequence[Segment], partition: CPPartition, rank: int, window: int, device: torch.device
) -> AttentionPlan:
    """Build the calls for attention in which a token sees the last `window` tokens, itself included.

    No kernel has to know the window. Each chunk is cut into pieces of at most `window` tokens, which attend causally to
    themselves. What a piece sees of earlier tokens is rectangles and one triangle, which is causal if read backwards.
    """
    lengths: list[int] = []
    rectangles: list[_Block] = []
    triangles: list[_Block] = []
    start = 0
    for index, offsets, _ in partition.parts[rank]:
        parent = segments[index].parent
        prompt = np.empty(0, np.int32) if parent is None else partition.places[parent]
        history = np.concatenate([prompt, partition.places[index]])
        for first in range(0, len(offsets), window):
            piece = offsets[first : first + window]
            queries, end = np.arange(start, start + min(len(piece), window - 1)), len(prompt) + piece[0]
            keys = history[max(end - window + 1, 0) : end]
            lengths.append(len(piece))
            start += len(piece)
            # Each of the last `cut` queries sees one fewer of the first `cut` keys than the query before it.
            cut = max(len(queries) + len(keys) - (window - 1), 0)
            early, late = queries[: len(queries) - cut], queries[len(queries) - cut :]
            rectangles += filter(_has_tokens, [(early, keys), (late, keys[cut:])])
            triangles += filter(_has_tokens, [(late[::-1], keys[:cut][::-1])])
    calls = (_make_call(blocks, device, blocks is triangles) for blocks in (rectangles, triangles) if blocks)
    return AttentionPlan(VarlenBlocks.of(lengths, lengths, True, device), tuple(calls), repeats_keys=True)


def _has_tokens(block: _Block) -> bool:
    return all(map(len, block))


def _make_call(blocks: Sequence[_Block], device: torch.device, is_causal: bool = False) -> VarlenCall:
    sides = list(zip(*blocks, strict=True))
    queries, keys = (torch.tensor(np.concatenate(runs, dtype=np.int64), device=device) for runs in sides)
    query_lengths, key_lengths = ([len(run) for run in runs] for runs in sides)
    return VarlenCall(queries, keys, VarlenBlocks.of(query_lengths, key_lengths, is_causal, device))
