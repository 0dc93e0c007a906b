"""The layouts of a model in the trainer, in vLLM and in transformers, and of the optimizer's state."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import lcm, prod

from torch import Tensor

from hybrid_grpo.models.spec import EMBEDDING, HEAD, Architecture, Dimensions, Experts, Split, TensorSpec
from hybrid_grpo.resharding.layout import Box, Layout, Shape, Shard

# The layouts that a model is held in.
#
# The trainer keeps vLLM's local names, QKV order and vocabulary padding, so `sharded_layout` describes both, and equal
# seats hold equal tensors.


VOCAB_MULTIPLE = 64  # vLLM's, whatever its TP size


@dataclass(frozen=True)
class ShardSpec:
    """One rank's part of a model."""

    tp_rank: int
    tp_size: int
    layers: range
    separate_head: bool = False  # holds a tied head as a second tensor
    experts: range | None = None  # holds these experts whole; with None, its TP share of every expert


def padded_vocab(vocab: int, tp_size: int) -> int:
    multiple = lcm(VOCAB_MULTIPLE, tp_size)
    return -(-vocab // multiple) * multiple


def vocab_rows(vocab: int, tp_rank: int, tp_size: int) -> range:
    """The token ids on a rank; the rest of its rows, perhaps all, are padding."""
    rows = padded_vocab(vocab, tp_size) // tp_size
    return range(tp_rank * rows, min((tp_rank + 1) * rows, vocab))


def pipeline_stages(layers: int, stages: int) -> list[range]:
    """Spare layers go to the earlier stages, since the last one also runs the head."""
    each, spare = divmod(layers, stages)
    edges = [stage * each + min(stage, spare) for stage in range(stages + 1)]
    return [range(edges[stage], edges[stage + 1]) for stage in range(stages)]


def held_experts(dims: Dimensions, ep_rank: int, ep_size: int) -> range | None:
    """A trainer's rank holds its experts whole, whatever its TP size. None for a dense model."""
    if dims.experts is None:
        return None
    each = dims.experts.count // ep_size
    return range(ep_rank * each, (ep_rank + 1) * each)


def trainer_shard_specs(
    dims: Dimensions, world_size: int, tp_size: int, pp_size: int, ep_size: int = 1
) -> list[ShardSpec]:
    """In Megatron's rank order: TP varies fastest, and PP slowest. Consecutive ranks also divide the experts."""
    stages = pipeline_stages(dims.layers, pp_size)
    per_stage = world_size // pp_size
    return [
        ShardSpec(
            rank % tp_size,
            tp_size,
            stages[rank // per_stage],
            separate_head=pp_size > 1 and rank >= world_size - per_stage,
            experts=held_experts(dims, rank % ep_size, ep_size),
        )
        for rank in range(world_size)
    ]


def sampler_shard_specs(dims: Dimensions, world_size: int, tp_size: int) -> list[ShardSpec]:
    """In vLLM's rank order: consecutive ranks form a TP group."""
    return [ShardSpec(rank % tp_size, tp_size, range(dims.layers)) for rank in range(world_size)]


def same_slices(
    tp_size: int, pp_size: int, sampler_tp_size: int, experts: Experts | None = None, ep_size: int = 1
) -> bool:
    """Whether each rank's trainer and sampler hold the same part of the model, and so can hold it once."""
    return pp_size == 1 and tp_size == sampler_tp_size and (experts is None or tp_size == ep_size == 1)


def sharded_layout(architecture: Architecture, shard_specs: Sequence[ShardSpec]) -> Layout:
    shards: dict[str, list[Shard]] = defaultdict(list)
    local_shapes: dict[int, dict[str, Shape]] = {}
    contents = {shard_spec: _contents(architecture, shard_spec) for shard_spec in set(shard_specs)}
    for rank, shard_spec in enumerate(shard_specs):
        local_shapes[rank], parts = contents[shard_spec]
        for tensor, box, start in parts:
            shards[tensor.name].append(Shard(rank, box, tensor.fused_name, start))
    return Layout(checkpoint_shapes(architecture), {name: tuple(found) for name, found in shards.items()}, local_shapes)


def transformers_layout(architecture: Architecture, ranks: int) -> Layout:
    """A whole model on every rank. transformers stacks the experts, and keeps the rest as a checkpoint has it."""
    tensors = tuple(
        replace(tensor, split=Split.NONE, fused_name=tensor.name) if tensor.expert is None else tensor
        for tensor in architecture.tensors
    )
    return sharded_layout(replace(architecture, tensors=tensors), sampler_shard_specs(architecture.dims, ranks, 1))


def unsharded_layout(shapes: Mapping[str, Shape], holders: Mapping[int, Iterable[str]]) -> Layout:
    """Whole tensors under their checkpoint names, as in files."""
    local_shapes = {rank: {name: shapes[name] for name in names} for rank, names in holders.items()}
    shards: dict[str, tuple[Shard, ...]] = defaultdict(tuple)
    for rank, held in local_shapes.items():
        for name, shape in held.items():
            shards[name] += (Shard(rank, Box.whole(shape), name, (0,) * len(shape)),)
    return Layout({name: shapes[name] for name in shards}, dict(shards), local_shapes)


def checkpoint_shapes(architecture: Architecture) -> dict[str, Shape]:
    return {tensor.name: tensor.shape for tensor in architecture.tensors}


def _contents(
    architecture: Architecture, shard_spec: ShardSpec
) -> tuple[dict[str, Shape], list[tuple[TensorSpec, Box, Shape]]]:
    """A seat's local shapes, and its box of each tensor with where that starts in the local one."""
    held: dict[str, Shape] = {}
    parts = []
    cut = cache(partial(_slice, architecture.dims, shard_spec))  # thousands of experts have the same few shapes
    for tensor in _seated(architecture, shard_spec):
        is_whole = tensor.expert is not None and shard_spec.experts is not None
        box, rows = cut(tensor.shape, Split.NONE if is_whole else tensor.split)
        first_row = held.get(tensor.fused_name, (0,))[0]
        held[tensor.fused_name] = (first_row + rows, *box.size[1:])
        if box.numel:
            parts.append((tensor, box, (first_row, *[0] * (len(box.size) - 1))))
    return held, parts


def _seated(architecture: Architecture, shard_spec: ShardSpec) -> Iterator[TensorSpec]:
    for tensor in architecture.tensors:
        elsewhere = (
            tensor.expert is not None and shard_spec.experts is not None and tensor.expert not in shard_spec.experts
        )
        if tensor.layer in shard_spec.layers and not elsewhere:
            yield tensor
        if tensor.name == EMBEDDING and architecture.dims.tied and shard_spec.separate_head:
            yield replace(tensor, fused_name=HEAD)


def _slice(dims: Dimensions, shard_spec: ShardSpec, shape: Shape, split: Split) -> tuple[Box, int]:
    """A seat's box of a tensor, and the local rows that it takes, padding included."""
    box, rank, ranks = Box.whole(shape), shard_spec.tp_rank, shard_spec.tp_size
    match split:
        case Split.VOCAB:
            ids = vocab_rows(dims.vocab, rank, ranks)
            return box.along(0, ids.start, len(ids)), padded_vocab(dims.vocab, ranks) // ranks
        case Split.ROWS:
            box = _share(box, 0, rank, ranks)
        case Split.COLUMNS:
            box = _share(box, 1, rank, ranks)
        case Split.KV_HEADS:
            parts = min(ranks, dims.kv_heads)
            box = _share(box, 0, rank * parts // ranks, parts)
    return box, box.size[0]


def _share(box: Box, dim: int, part: int, parts: int) -> Box:
    size = box.size[dim] // parts
    return box.along(dim, part * size, size)


type Spans = Mapping[str, range]  # one rank's runs of elements, by local name


def flat_layout(layout: Layout, spans: Sequence[Spans]) -> Layout:
    """`spans` is by rank. Each run becomes up to three local tensors, which `flat_views` gives."""
    pieces = {
        (rank, name): _pieces(name, layout.local_shapes[rank][name], span)
        for rank, held in enumerate(spans)
        for name, span in held.items()
    }
    local_shapes: dict[int, dict[str, Shape]] = defaultdict(dict)
    for (rank, _), boxes in pieces.items():
        local_shapes[rank] |= {piece: box.size for piece, box in boxes.items()}
    shards = {
        name: tuple(part for shard in whole for part in _cut(shard, pieces.get((shard.rank, shard.local_name), {})))
        for name, whole in layout.shards.items()
    }
    return Layout(layout.shapes, shards, dict(local_shapes))


def flat_views(shapes: Mapping[str, Shape], spans: Spans, flat: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One rank's tensors in a `flat_layout`, as views of its runs. `shapes` are those of its whole local tensors."""
    views = {}
    for name, span in spans.items():
        boxes = _pieces(name, shapes[name], span)
        for (piece, box), part in zip(boxes.items(), flat[name].split([b.numel for b in boxes.values()]), strict=True):
            views[piece] = part.view(box.size)
    return views


def _pieces(name: str, shape: Shape, span: range) -> dict[str, Box]:
    """A run of a matrix is the end of a row, whole rows, and the start of a row."""
    if len(shape) == 1:
        return {name: Box((span.start,), (len(span),))}
    width, boxes, at = prod(shape[1:]), [], span.start
    while at < span.stop:
        row, column = divmod(at, width)
        rows = 0 if column else (span.stop - at) // width
        boxes.append(Box((row, column), (rows, width) if rows else (1, min(width - column, span.stop - at))))
        at += boxes[-1].numel
    return {f"{name}#{number}": box for number, box in enumerate(boxes)}


def _cut(shard: Shard, pieces: Mapping[str, Box]) -> list[Shard]:
    parts = []
    for piece, box in pieces.items():
        if common := box.overlap(shard.locate(shard.box)):
            within = tuple(corner - origin for corner, origin in zip(common.start, box.start, strict=True))
            parts.append(Shard(shard.rank, common.moved(shard.local_start, shard.box.start), piece, within))
    return parts
