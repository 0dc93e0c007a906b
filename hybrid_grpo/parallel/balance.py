"""Partitions a step's examples over the data-parallel replicas and into micro-batches, balancing their tokens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from heapq import heapreplace
from itertools import chain, groupby
from typing import NamedTuple

from hybrid_grpo.config.engines import MICRO_BATCHES_PER_STAGE
from hybrid_grpo.distributed.holders import fetch_tokens, summaries_of
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.packing import PackedSequence, pack
from hybrid_grpo.parallel.router_replay import with_routes
from hybrid_grpo.records import Sample, SFTExample

MIN_EFFICIENT_TOKENS = 1024  # in a shorter micro-batch, a GPU mostly waits for kernel launches


class _Item(NamedTuple):
    position: int  # index among the step's examples
    group: int  # equal for consecutive examples that share a prompt
    prompt_tokens: int
    completion_tokens: int


type _Items = list[_Item]


@dataclass(frozen=True)
class MicroBatch[T]:
    indices: Sequence[int]  # of its examples, among the step's examples
    examples: Sequence[T]  # with their tokens
    packed: PackedSequence


def make_micro_batches[T: (Sample, SFTExample)](
    examples: Sequence[T], parallel: ParallelState, tokens: int | None, min_count: int = 1, for_loss: bool = True
) -> list[MicroBatch[T]]:
    """Return this rank's micro-batches, packed, each of at most `tokens` tokens unless it is a single example.

    All ranks call this together, and each fetches the tokens of its own micro-batches from their holders.
    A replica with no examples gets `min_count` empty micro-batches, so that it still joins the collectives.
    Expert-parallel ranks exchange tokens in every layer of every micro-batch, so they all get the same number.
    """
    dp, cp, stages = parallel.groups.dp, parallel.groups.cp, parallel.groups.pp.size()
    multiple = parallel.groups.tp.size() if parallel.sequence_parallel else 1
    padded_to = multiple * cp.size()
    limit = tokens and max(tokens // padded_to, 1) * padded_to
    shares_experts = parallel.groups.ep.size() > 1
    partition = partition_by_tokens(examples, dp.rank(), dp.size(), limit, stages, equal_counts=shares_experts)
    if not partition:
        partition = [[] for _ in range(min_count)]
    examples = fetch_tokens(parallel.world, examples, chain(*partition), for_loss)
    routed, device = with_routes(examples), parallel.world.device
    packed = (pack([routed[i] for i in indices], multiple, device, cp.rank(), cp.size()) for indices in partition)
    return [
        MicroBatch(indices, [examples[i] for i in indices], sequence)
        for indices, sequence in zip(partition, packed, strict=True)
    ]


def partition_by_tokens(
    examples: Sequence[Sample | SFTExample],
    replica: int,
    replicas: int,
    limit: int | None,
    stages: int = 1,
    equal_counts: bool = False,
) -> list[list[int]]:
    """Return one replica's micro-batches, as indices into `examples`. Fully masked examples are dropped.

    A micro-batch has at most `limit` tokens, unless it is a single example.
    With `equal_counts`, all replicas get the same number of micro-batches, some of which may be empty.
    """
    items = _make_items(examples)
    limit = limit or _count_tokens(items)
    shares = _partition_over_replicas(items, replicas)
    considered = range(replicas) if equal_counts else [replica]
    pieces = {index: _split_oversized_groups(shares[index], limit) for index in considered}
    sizes = {index: list(map(_count_tokens, found)) for index, found in pieces.items()}
    count = max(_count_micro_batches(piece_sizes, limit, stages) for piece_sizes in sizes.values())
    batches = _assign_evenly(sizes[replica], count)
    return [sorted(item.position for piece in batch for item in pieces[replica][piece]) for batch in batches]


def _make_items(examples: Sequence[Sample | SFTExample]) -> _Items:
    """Return an item for each example that has a loss. This reads only summaries, so every rank gets the same."""
    by_prompt = groupby(enumerate(summaries_of(examples)), key=lambda pair: pair[1].routed_prompt or pair[1].prompt)
    return [
        _Item(position, group, shared.tokens, summary.prompt.tokens - shared.tokens + summary.input_tokens)
        for group, (shared, members) in enumerate(by_prompt)
        for position, summary in members
        if examples[position].loss_tokens
    ]


def _partition_over_replicas(items: _Items, replicas: int) -> list[_Items]:
    """Try a contiguous and a greedy partition, and return the one whose largest share has fewer tokens.

    A contiguous partition repeats few prompts on a second replica. A greedy one balances long groups better.
    """
    if replicas == 1:
        return [items]
    groups = sorted(((_count_tokens(group), group) for group in _group_by_prompt(items)), reverse=True)
    strategies = partial(_split_contiguously, items), partial(_split_greedily, groups, replicas)
    candidates = (_split_with_lowest_limit(items, replicas, split) for split in strategies)
    best = min(candidates, key=_largest_and_total)
    return [sorted(share) for share in best] + [[] for _ in range(replicas - len(best))]


def _largest_and_total(shares: list[_Items]) -> tuple[int, int]:
    sizes = [_count_tokens(share) for share in shares]
    return max(sizes, default=0), sum(sizes)


def _split_greedily(groups: Sequence[tuple[int, _Items]], count: int, limit: int) -> list[_Items]:
    """Add each group to the share with the fewest tokens, and what doesn't fit there to the next such share.

    Returns more than `count` shares if the groups don't fit under `limit`.
    """
    shares: list[_Items] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for size, group in groups:
        while group:
            load, lightest = loads[0]
            taken = group if load + size <= limit else _split_contiguously(group, limit - load)[0]
            added = size if taken is group else _count_tokens(taken)
            if load + added > limit:
                return [*shares, group]
            shares[lightest] += taken
            heapreplace(loads, (load + added, lightest))
            group = group[len(taken) :]
            size = _count_tokens(group)
    return shares


def _split_oversized_groups(items: _Items, limit: int) -> list[_Items]:
    """Return the groups, largest first. A group over `limit` is split evenly into as few pieces as possible."""

    def split(group: _Items) -> list[_Items]:
        fewest = _split_contiguously(group, limit)
        if len(fewest) == 1 or max(map(_count_tokens, fewest)) > limit:
            return fewest
        return _split_with_lowest_limit(group, len(fewest), partial(_split_contiguously, group))

    pieces = [piece for group in _group_by_prompt(items) for piece in split(group)]
    return sorted(pieces, key=_count_tokens, reverse=True)


def _count_micro_batches(sizes: Sequence[int], limit: int, stages: int) -> int:
    """Return the fewest micro-batches that hold pieces of these sizes and still keep a pipeline busy."""

    def are_enough(count: int) -> bool:
        batches = _assign_evenly(sizes, count)
        return all(len(batch) == 1 or sum(sizes[piece] for piece in batch) <= limit for batch in batches)

    to_fill_pipeline = 1
    if stages > 1:
        to_fill_pipeline = min(max(sum(sizes) // MIN_EFFICIENT_TOKENS, stages), MICRO_BATCHES_PER_STAGE * stages)
    return bisect_left(range(len(sizes)), True, lo=min(to_fill_pipeline, len(sizes)), key=are_enough)


def _assign_evenly(sizes: Sequence[int], count: int) -> list[list[int]]:
    """Add each piece to the shortest of `count` micro-batches, and return the piece indices of each.

    A larger `count` never makes the longest micro-batch longer, so callers can bisect over it.
    """
    batches: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for piece, size in enumerate(sizes):
        load, shortest = loads[0]
        batches[shortest].append(piece)
        heapreplace(loads, (load + size, shortest))
    return batches


def _split_with_lowest_limit(items: _Items, count: int, split: Callable[[int], list[_Items]]) -> list[_Items]:
    """Return `split(limit)` for the lowest token limit that gives at most `count` parts."""
    longest = max((item.prompt_tokens + item.completion_tokens for item in items), default=0)
    lowest = bisect_left(range(_count_tokens(items)), True, lo=longest, key=lambda limit: len(split(limit)) <= count)
    return split(lowest)


def _split_contiguously(items: _Items, limit: int) -> list[_Items]:
    """Split the items into consecutive runs, each as long as `limit` allows and never empty."""
    runs: list[_Items] = []
    used = 0
    for item in items:
        used += item.completion_tokens + (0 if runs and runs[-1][-1].group == item.group else item.prompt_tokens)
        if not runs or used > limit:
            runs.append([])
            used = item.prompt_tokens + item.completion_tokens
        runs[-1].append(item)
    return runs


def _group_by_prompt(items: _Items) -> list[_Items]:
    return [list(group) for _, group in groupby(items, key=lambda item: item.group)]


def _count_tokens(items: _Items) -> int:
    """Return the items' packed length, in which a shared prompt counts once."""
    prompt_tokens = {item.group: item.prompt_tokens for item in items}
    return sum(prompt_tokens.values()) + sum(item.completion_tokens for item in items)
