"""The layouts of a model in the trainer, in vLLM and in transformers, and of the optimizer state.

The trainer uses vLLM's local names, QKV order and vocabulary padding. So `sharded_layout` describes both, and two ranks
with equal `ShardSpec`s hold equal tensors.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from math import lcm, prod

from torch import Tensor

from hybrid_grpo.models.blocks import VOCAB_MULTIPLE, Split, TensorSpec
from hybrid_grpo.models.mlps import Experts
from hybrid_grpo.models.spec import ModelSpec, TensorTable
from hybrid_grpo.resharding.layout import Box, Layout, Shape, Shard

type Spans = Mapping[str, range]  # one rank's range of elements in each flattened tensor, by local name


@dataclass(frozen=True)
class ShardSpec:
    """One rank's part of a model."""

    tp_rank: int
    tp_size: int
    layers: range
    separate_head: bool = False  # holds a tied head as a second tensor
    experts: range | None = None  # the rank holds these experts unsplit; with None, its TP slice of every expert


def padded_vocab(vocab: int, tp_size: int) -> int:
    multiple = lcm(VOCAB_MULTIPLE, tp_size)
    return -(-vocab // multiple) * multiple


def vocab_rows(vocab: int, tp_rank: int, tp_size: int) -> range:
    """Return the token ids that a TP rank holds. The rest of its rows, perhaps all, are padding."""
    rows = padded_vocab(vocab, tp_size) // tp_size
    return range(tp_rank * rows, min((tp_rank + 1) * rows, vocab))


def pipeline_stages(layers: int, stages: int) -> list[range]:
    """Return each stage's layers. Extra layers go to the earlier stages, since the last stage also runs the head."""
    each, spare = divmod(layers, stages)
    edges = [stage * each + min(stage, spare) for stage in range(stages + 1)]
    return [range(edges[stage], edges[stage + 1]) for stage in range(stages)]


def held_experts(spec: ModelSpec, ep_rank: int, ep_size: int) -> range | None:
    """Return the whole experts that a rank of an EP group holds, or None for a dense model."""
    if spec.experts is None:
        return None
    each = spec.experts.count // ep_size
    return range(ep_rank * each, (ep_rank + 1) * each)


def trainer_shard_specs(
    spec: ModelSpec, world_size: int, tp_size: int, pp_size: int, ep_size: int = 1
) -> list[ShardSpec]:
    """Return each trainer rank's part, in Megatron's order: TP varies fastest, and PP slowest.

    Consecutive ranks also form an EP group.
    """
    stages = pipeline_stages(len(spec.layers), pp_size)
    per_stage = world_size // pp_size
    return [
        ShardSpec(
            rank % tp_size,
            tp_size,
            stages[rank // per_stage],
            separate_head=pp_size > 1 and rank >= world_size - per_stage,
            experts=held_experts(spec, rank % ep_size, ep_size),
        )
        for rank in range(world_size)
    ]


def sampler_shard_specs(spec: ModelSpec, world_size: int, tp_size: int) -> list[ShardSpec]:
    """Return each sampler rank's part, in vLLM's order: consecutive ranks form a TP group, which is also EP's."""
    is_whole = spec.experts is not None and spec.experts.whole_in_vllm(tp_size)
    group = [
        ShardSpec(
            rank, tp_size, range(len(spec.layers)), experts=held_experts(spec, rank, tp_size) if is_whole else None
        )
        for rank in range(tp_size)
    ]
    return [group[rank % tp_size] for rank in range(world_size)]


def same_slices(
    tp_size: int, pp_size: int, sampler_tp_size: int, experts: Experts | None = None, ep_size: int = 1
) -> bool:
    """Return whether each rank's trainer and sampler hold the same part of the model, and so can share it."""
    return pp_size == 1 and tp_size == sampler_tp_size and (experts is None or ep_size == tp_size)


def sharded_layout(table: TensorTable, shard_specs: Sequence[ShardSpec]) -> Layout:
    """Return the layout in which rank i holds the part that `shard_specs[i]` describes."""
    return _sharded_layout(table.tensors, shard_specs)


def local_shapes_of(tensors: Iterable[TensorSpec], shard_spec: ShardSpec) -> dict[str, Shape]:
    """Return the shapes of the local tensors in which one rank holds its part of `tensors`, padding included."""
    return _rank_contents(tensors, shard_spec)[0]


def _sharded_layout(tensors: Sequence[TensorSpec], shard_specs: Sequence[ShardSpec]) -> Layout:
    shards: dict[str, list[Shard]] = defaultdict(list)
    local_shapes: dict[int, dict[str, Shape]] = {}
    contents = {shard_spec: _rank_contents(tensors, shard_spec) for shard_spec in set(shard_specs)}
    for rank, shard_spec in enumerate(shard_specs):
        local_shapes[rank], parts = contents[shard_spec]
        for tensor, box, start in parts:
            shards[tensor.name].append(Shard(rank, box, tensor.fused_name, start))
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    dtypes = {tensor.name: tensor.dtype for tensor in tensors if tensor.dtype}
    return Layout(shapes, {name: tuple(found) for name, found in shards.items()}, local_shapes, dtypes)


def transformers_layout(table: TensorTable, ranks: int) -> Layout:
    """Return the layout with a full copy on every rank. transformers stacks the experts, and fuses nothing else."""
    tensors = [
        replace(tensor, split=Split.NONE, fused_name=tensor.name) if tensor.expert is None else tensor
        for tensor in table.tensors
    ]
    all_layers = range(max(tensor.layer for tensor in tensors) + 1)
    return _sharded_layout(tensors, [ShardSpec(tp_rank=0, tp_size=1, layers=all_layers)] * ranks)


def unsharded_layout(shapes: Mapping[str, Shape], holders: Mapping[int, Iterable[str]]) -> Layout:
    """Return the layout of unsplit tensors under their checkpoint names, as in files. `holders` is by rank."""
    local_shapes = {rank: {name: shapes[name] for name in names} for rank, names in holders.items()}
    shards: dict[str, tuple[Shard, ...]] = defaultdict(tuple)
    for rank, held in local_shapes.items():
        for name, shape in held.items():
            shards[name] += (Shard(rank, Box.whole(shape), name, (0,) * len(shape)),)
    return Layout({name: shapes[name] for name in shards}, dict(shards), local_shapes)


def checkpoint_shapes(table: TensorTable) -> dict[str, Shape]:
    return {tensor.name: tensor.shape for tensor in table.tensors}


def _rank_contents(
    tensors: Iterable[TensorSpec], shard_spec: ShardSpec
) -> tuple[dict[str, Shape], list[tuple[TensorSpec, Box, Shape]]]:
    """Return a rank's local shapes, and its box of each tensor with the box's start in the local tensor."""
    held: dict[str, Shape] = {}
    parts = []
    cut = cache(partial(_slice, shard_spec))  # thousands of experts have the same few shapes
    for tensor in _tensors_on_rank(tensors, shard_spec):
        is_unsplit = tensor.expert is not None and shard_spec.experts is not None
        if tensor.sections and shard_spec.tp_size > 1:
            slices = _section_slices(shard_spec, tensor)
        else:
            slices = [cut(tensor.shape, Split.NONE if is_unsplit else tensor.split, tensor.kv_heads)]
        for box, rows in slices:
            first_row = held.get(tensor.fused_name, (0,))[0]
            held[tensor.fused_name] = (first_row + rows, *box.size[1:])
            if box.numel:
                parts.append((tensor, box, (first_row, *[0] * (len(box.size) - 1))))
    return held, parts


def _tensors_on_rank(tensors: Iterable[TensorSpec], shard_spec: ShardSpec) -> Iterator[TensorSpec]:
    """Yield the tensors of which the rank holds a part."""
    experts = shard_spec.experts
    for tensor in tensors:
        on_another_ep_rank = tensor.expert is not None and experts is not None and tensor.expert not in experts
        if tensor.layer in shard_spec.layers and not on_another_ep_rank:
            yield tensor
        if tensor.tied_name and shard_spec.separate_head:
            yield replace(tensor, fused_name=tensor.tied_name)


def _slice(shard_spec: ShardSpec, shape: Shape, split: Split, kv_heads: int) -> tuple[Box, int]:
    """Return a rank's box of a tensor, and the number of local rows that it takes, padding included."""
    box, rank, ranks = Box.whole(shape), shard_spec.tp_rank, shard_spec.tp_size
    match split:
        case Split.VOCAB:
            ids = vocab_rows(shape[0], rank, ranks)
            return box.along(0, ids.start, len(ids)), padded_vocab(shape[0], ranks) // ranks
        case Split.ROWS:
            box = _even_part(box, 0, rank, ranks)
        case Split.COLUMNS:
            box = _even_part(box, 1, rank, ranks)
        case Split.KV_HEADS:
            parts = min(ranks, kv_heads)
            box = _even_part(box, 0, rank * parts // ranks, parts)
    return box, box.size[0]


def _section_slices(shard_spec: ShardSpec, tensor: TensorSpec) -> list[tuple[Box, int]]:
    """Return a rank's box of each section of a tensor, with its number of rows."""
    starts, whole = accumulate(tensor.sections, initial=0), Box.whole(tensor.shape)
    sections = (whole.along(0, start, rows) for start, rows in zip(starts, tensor.sections, strict=False))
    boxes = (_even_part(section, 0, shard_spec.tp_rank, shard_spec.tp_size) for section in sections)
    return [(box, box.size[0]) for box in boxes]


def _even_part(box: Box, dim: int, part: int, parts: int) -> Box:
    size = box.size[dim] // parts
    return box.along(dim, part * size, size)


def flat_layout(layout: Layout, spans: Sequence[Spans]) -> Layout:
    """Return the layout of the distributed optimizer's state, in which a rank holds a span of each flattened tensor.

    `spans` is by rank. Each span becomes up to three local tensors, which `flat_views` returns.
    """
    pieces = {
        (rank, name): _span_boxes(name, layout.local_shapes[rank][name], span)
        for rank, held in enumerate(spans)
        for name, span in held.items()
    }
    local_shapes: dict[int, dict[str, Shape]] = defaultdict(dict)
    for (rank, _), boxes in pieces.items():
        local_shapes[rank] |= {piece: box.size for piece, box in boxes.items()}
    shards = {
        name: tuple(
            part for shard in whole for part in _intersect_shard(shard, pieces.get((shard.rank, shard.local_name), {}))
        )
        for name, whole in layout.shards.items()
    }
    return Layout(layout.shapes, shards, dict(local_shapes))


def flat_views(shapes: Mapping[str, Shape], spans: Spans, flat: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return one rank's tensors in a `flat_layout`, as views of `flat`. `shapes` are its unflattened local shapes."""
    views = {}
    for name, span in spans.items():
        boxes = _span_boxes(name, shapes[name], span)
        for (piece, box), part in zip(boxes.items(), flat[name].split([b.numel for b in boxes.values()]), strict=True):
            views[piece] = part.view(box.size)
    return views


def _span_boxes(name: str, shape: Shape, span: range) -> dict[str, Box]:
    """Return a span of a flattened matrix as up to three boxes: the end of a row, full rows, and the start of a row."""
    if len(shape) == 1:
        return {name: Box((span.start,), (len(span),))}
    width, boxes, at = prod(shape[1:]), [], span.start
    while at < span.stop:
        row, column = divmod(at, width)
        rows = 0 if column else (span.stop - at) // width
        boxes.append(Box((row, column), (rows, width) if rows else (1, min(width - column, span.stop - at))))
        at += boxes[-1].numel
    return {f"{name}#{number}": box for number, box in enumerate(boxes)}


def _intersect_shard(shard: Shard, pieces: Mapping[str, Box]) -> list[Shard]:
    parts = []
    for piece, box in pieces.items():
        if common := box.overlap(shard.locate(shard.box)):
            within = tuple(corner - origin for corner, origin in zip(common.start, box.start, strict=True))
            parts.append(Shard(shard.rank, common.moved(shard.local_start, shard.box.start), piece, within))
    return parts
