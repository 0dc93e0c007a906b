"""The layout of a sharded optimizer's state: each rank holds a run of each flattened local tensor."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod

from torch import Tensor

from hybrid_grpo.resharding.layout import Box, Layout, Shape, Shard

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
