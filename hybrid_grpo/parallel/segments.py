"""A packed row as a list of segments, and which of their tokens each context-parallel rank holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of a row. Each sees its parent segment whole, and its own segment up to itself."""

    length: int
    parent: int | None = None  # index of a segment that has no parent itself


class Piece(NamedTuple):
    segment: int
    offsets: range  # within the segment; never empty
    is_late: bool  # the second of a rank's two pieces of that segment


@dataclass(frozen=True)
class Deal:
    """The ranks' parts are equally long. One after the other they make the gathered row."""

    parts: Sequence[Sequence[Piece]]
    places: Sequence[Sequence[int]]  # for each segment, where its tokens are in the gathered row


def deal(segments: Sequence[Segment], ranks: int) -> Deal:
    """Each segment is dealt to the ranks and back, so that all get equally much of its tokens and of its attention.

    The row's length must divide by `ranks`.
    """
    parts: list[list[Piece]] = [[] for _ in range(ranks)]
    dealt = 0
    for index, segment in enumerate(segments):
        each, spare = divmod(segment.length, ranks)
        counts = [each + ((rank - dealt) % ranks < spare) for rank in range(ranks)]  # spare tokens go round
        early = [count // 2 for count in counts] if ranks > 1 else counts
        late = [count - first for count, first in zip(counts, early, strict=True)]
        for turn, offsets in enumerate(starmap(range, pairwise(accumulate([0, *early, *reversed(late)])))):
            if offsets:
                parts[min(turn, 2 * ranks - 1 - turn)].append(Piece(index, offsets, turn >= ranks))
        dealt += segment.length
    places, start = [[0] * segment.length for segment in segments], 0
    for part in parts:
        for index, offsets, _ in part:
            places[index][offsets.start : offsets.stop] = range(start, start + len(offsets))
            start += len(offsets)
    return Deal(parts, places)
