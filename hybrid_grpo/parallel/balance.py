"""Divides a step's examples among the data-parallel replicas and into micro-batches, by their tokens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from heapq import heapreplace
from itertools import groupby
from typing import NamedTuple

from hybrid_grpo.config.engines import ROWS_PER_STAGE
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.packing import Example, PackedRow, inputs, pack, prompt_of
from hybrid_grpo.parallel.router_replay import with_routes

SHORT_ROW = 1024  # tokens; with fewer, a GPU mostly waits for its kernels' launches


class _Item(NamedTuple):
    position: int  # among the examples
    group: int  # consecutive examples with one prompt have one number
    prompt_tokens: int
    own_tokens: int


type _Items = list[_Item]


def partition_by_tokens(
    examples: Sequence[Example], replica: int, replicas: int, limit: int | None, stages: int = 1, in_step: bool = False
) -> list[list[int]]:
    """One replica's rows, as indices of `examples`. An example with no unmasked token is in nobody's.

    A row has at most `limit` tokens, unless it is a single example. With `in_step`, all replicas get equally many rows,
    some of which may be empty.
    """
    items = [
        _Item(position, group, len(example.prompt_ids), len(inputs(example)))
        for group, (_, members) in enumerate(groupby(enumerate(examples), key=lambda pair: prompt_of(pair[1])))
        for position, example in members
        if any(example.loss_mask)
    ]
    limit, shares = limit or _tokens(items), _shares(items, replicas)
    pieces = {index: _pieces(shares[index], limit) for index in (range(replicas) if in_step else [replica])}
    sizes = {index: list(map(_tokens, found)) for index, found in pieces.items()}
    rows = _even(sizes[replica], max(_row_count(found, limit, stages) for found in sizes.values()))
    return [sorted(item.position for piece in row for item in pieces[replica][piece]) for row in rows]


def _shares(items: _Items, replicas: int) -> list[_Items]:
    """The way with the smaller largest share. Consecutive shares repeat few prompts; dealt ones even out long ones."""
    if replicas == 1:
        return [items]
    groups = sorted(((_tokens(group), group) for group in _groups(items)), reverse=True)
    ways = (_tightest(items, replicas, parts) for parts in (partial(_cut, items), partial(_deal, groups, replicas)))
    best = min(ways, key=lambda shares: (max(map(_tokens, shares), default=0), sum(map(_tokens, shares))))
    return [sorted(share) for share in best] + [[] for _ in range(replicas - len(best))]


def _deal(groups: Sequence[tuple[int, _Items]], count: int, limit: int) -> list[_Items]:
    """Each group joins the lightest share, and what doesn't fit there, the next. One share more means no room."""
    shares: list[_Items] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for size, group in groups:
        while group:
            load, lightest = loads[0]
            taken = group if load + size <= limit else _cut(group, limit - load)[0]
            if load + (added := size if taken is group else _tokens(taken)) > limit:
                return [*shares, group]
            shares[lightest] += taken
            heapreplace(loads, (load + added, lightest))
            group = group[len(taken) :]
            size = _tokens(group)
    return shares


def _pieces(items: _Items, limit: int) -> list[_Items]:
    """The groups, largest first. Only one that fits no row is split: as seldom as can be, and evenly."""

    def split(group: _Items) -> list[_Items]:
        fewest = _cut(group, limit)
        if len(fewest) == 1 or max(map(_tokens, fewest)) > limit:
            return fewest
        return _tightest(group, len(fewest), partial(_cut, group))

    return sorted((piece for group in _groups(items) for piece in split(group)), key=_tokens, reverse=True)


def _row_count(sizes: Sequence[int], limit: int, stages: int) -> int:
    """As few as hold pieces of these sizes, but enough to keep a pipeline busy."""

    def are_enough(count: int) -> bool:
        return all(len(row) == 1 or sum(sizes[piece] for piece in row) <= limit for row in _even(sizes, count))

    busy = min(max(sum(sizes) // SHORT_ROW, stages), ROWS_PER_STAGE * stages) if stages > 1 else 1
    return bisect_left(range(len(sizes)), True, lo=min(busy, len(sizes)), key=are_enough)


def _even(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Rows of indices, each having joined the shortest. More rows never make the longest longer."""
    rows: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for piece, size in enumerate(sizes):
        load, shortest = loads[0]
        rows[shortest].append(piece)
        heapreplace(loads, (load + size, shortest))
    return rows


def _tightest(items: _Items, count: int, parts: Callable[[int], list[_Items]]) -> list[_Items]:
    """The `parts` for the least limit at which they are no more than `count`."""
    longest = max((item.prompt_tokens + item.own_tokens for item in items), default=0)
    return parts(bisect_left(range(_tokens(items)), True, lo=longest, key=lambda most: len(parts(most)) <= count))


def _cut(items: _Items, limit: int) -> list[_Items]:
    """Consecutive runs, each as long as `limit` allows and never empty."""
    runs: list[_Items] = []
    used = 0
    for item in items:
        used += item.own_tokens + (0 if runs and runs[-1][-1].group == item.group else item.prompt_tokens)
        if not runs or used > limit:
            runs.append([])
            used = item.prompt_tokens + item.own_tokens
        runs[-1].append(item)
    return runs


def _groups(items: _Items) -> list[_Items]:
    return [list(group) for _, group in groupby(items, key=lambda item: item.group)]


def _tokens(items: _Items) -> int:
    return sum({item.group: item.prompt_tokens for item in items}.values()) + sum(item.own_tokens for item in items)


@dataclass(frozen=True)
class MicroBatch:
    indices: Sequence[int]  # of its examples among the step's
    row: PackedRow


def own_micro_batches(
    examples: Sequence[Example], grid: ParallelState, tokens: int | None, least: int = 1
) -> list[MicroBatch]:
    """Empty rows make up the `least` that a pass needs for its collectives.

    Ranks that share experts trade tokens in every layer of every row, so they all get equally many rows.
    """
    dp, cp, stages = grid.groups.dp, grid.groups.cp, grid.groups.pp.size()
    multiple = grid.groups.tp.size() if grid.sequence_parallel else 1
    padded_to = multiple * cp.size()
    limit = tokens and max(tokens // padded_to, 1) * padded_to
    examples = with_routes(examples)
    rows = partition_by_tokens(examples, dp.rank(), dp.size(), limit, stages, in_step=grid.groups.ep.size() > 1)
    return [
        MicroBatch(indices, pack([examples[i] for i in indices], multiple, grid.world.device, cp.rank(), cp.size()))
        for indices in rows or [[]] * least
    ]
