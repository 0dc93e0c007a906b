"""Divides a step's examples among the data-parallel replicas and into micro-batches, by their tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby
from math import inf
from typing import NamedTuple

from hybrid_grpo.parallel.packing import Example, inputs


class _Item(NamedTuple):
    position: int  # among the examples
    group: int  # consecutive examples with one prompt have one number
    prompt_tokens: int
    own_tokens: int


def divide(examples: Sequence[Example], replica: int, replicas: int, limit: int | None) -> list[list[int]]:
    """One replica's rows, as indices of `examples`. An example with no unmasked token is in nobody's.

    A row has at most `limit` tokens, unless it is a single example.
    """
    items = [
        _Item(position, group, len(example.prompt_ids), len(inputs(example)))
        for group, (_, members) in enumerate(groupby(enumerate(examples), key=lambda pair: pair[1].prompt_ids))
        for position, example in members
        if any(example.loss_mask)
    ]
    # Consecutive shares split few groups. Of those, these make the largest share as small as it can be.
    largest = bisect_left(
        range(_tokens(items)), True, lo=_longest(items), key=lambda most: len(_cut(items, most)) <= replicas
    )
    shares = _cut(items, largest)
    rows = _fill(shares[replica], limit or inf) if replica < len(shares) else []
    return [sorted(item.position for item in row) for row in rows]


def _fill(items: Sequence[_Item], limit: float) -> list[list[_Item]]:
    """The largest group first, each into the first row that has room. Only a group that fits no row is split."""
    pieces = [piece for _, group in groupby(items, key=lambda item: item.group) for piece in _cut(list(group), limit)]
    rows: list[list[_Item]] = []
    used: list[int] = []
    for piece in sorted(pieces, key=_tokens, reverse=True):
        size = _tokens(piece)
        index = next((index for index, tokens in enumerate(used) if tokens + size <= limit), len(rows))
        if index == len(rows):
            rows.append([])
            used.append(0)
        rows[index] += piece
        used[index] += size
    return rows


def _cut(items: Sequence[_Item], limit: float) -> list[list[_Item]]:
    """Consecutive runs, each as long as `limit` allows and never empty."""
    runs: list[list[_Item]] = []
    used = 0
    for item in items:
        used += item.own_tokens + (0 if runs and runs[-1][-1].group == item.group else item.prompt_tokens)
        if not runs or used > limit:
            runs.append([])
            used = item.prompt_tokens + item.own_tokens
        runs[-1].append(item)
    return runs


def _tokens(items: Sequence[_Item]) -> int:
    return sum({item.group: item.prompt_tokens for item in items}.values()) + sum(item.own_tokens for item in items)


def _longest(items: Sequence[_Item]) -> int:
    return max((_tokens([item]) for item in items), default=0)
