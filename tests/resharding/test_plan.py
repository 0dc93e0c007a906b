import time
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid_grpo.models.mlps import DenseMLP, Experts
from hybrid_grpo.planning.layouts import expert_parallel_sizes, tensor_parallel_sizes
from hybrid_grpo.resharding.layout import EVERY_RANK, Box, Layout, LayoutError, Shard
from hybrid_grpo.resharding.model_layouts import (
    checkpoint_shapes,
    sampler_shard_specs,
    sharded_layout,
    trainer_shard_specs,
    unsharded_layout,
)
from hybrid_grpo.resharding.plan import Copy, Region, plan
from hybrid_grpo.resharding.transfer import rounds
from tests.support.sharding import PADDING, make_spec, numbered_checkpoint, shard_by_hand

SEEDED = settings(max_examples=150, derandomize=True, database=None, deadline=None)
QWEN_72B = make_spec(80, 8192, 29568, heads=64, kv_heads=8, head_dim=128, vocab=152064, tied=False, qkv_bias=True)


def carry_out(copies, sources, expected):
    """Run the copies one by one into blank tensors, counting the writes to each element."""
    targets = [{name: torch.full_like(tensor, PADDING) for name, tensor in held.items()} for held in expected]
    writes = [{name: torch.zeros_like(tensor) for name, tensor in held.items()} for held in expected]
    for copy in copies:
        source, target = copy.source, copy.target
        assert source.box.size == target.box.size
        targets[target.rank][target.name][target.box.index] = sources[source.rank][source.name][source.box.index]
        writes[target.rank][target.name][target.box.index] += 1
    for rank, held in enumerate(expected):
        for name, tensor in held.items():
            assert torch.equal(targets[rank][name], tensor), (rank, name)
            assert torch.equal(writes[rank][name], (tensor != PADDING).to(tensor.dtype)), (rank, name)


@st.composite
def placed_models(draw):
    """A model, and two placements of it: (layout, each rank's tensors)."""
    kv_heads = draw(st.sampled_from([1, 2, 3, 4]))
    heads = kv_heads * draw(st.sampled_from([1, 2, 4]))
    options = {name: draw(st.booleans()) for name in ("tied", "qkv_bias", "qk_norm")}
    spec = make_spec(1, 3, 24, heads, kv_heads, 2, draw(st.integers(1, 140)), **options)
    mlps = draw(st.lists(st.sampled_from([DenseMLP(24), Experts(4, 2, 24)]), min_size=1, max_size=5))
    spec = replace(spec, layers=tuple(replace(spec.layers[0], mlp=mlp) for mlp in mlps))
    checkpoint, ranks = numbered_checkpoint(spec), draw(st.sampled_from([1, 2, 4, 6, 8]))
    shapes = checkpoint_shapes(spec)

    def place(kind):
        if kind in ("files", "whole"):
            holders = [EVERY_RANK] if kind == "files" else range(ranks)
            return unsharded_layout(shapes, dict.fromkeys(holders, shapes)), [checkpoint] * ranks
        tp = draw(st.sampled_from([size for size in tensor_parallel_sizes(spec) if ranks % size == 0]))
        pp = draw(st.sampled_from([size for size in range(1, len(spec.layers) + 1) if ranks // tp % size == 0]))
        ep = draw(st.sampled_from(expert_parallel_sizes(spec, ranks // pp)))
        shard_specs = (
            trainer_shard_specs(spec, ranks, tp, pp, ep) if kind == "trainer" else sampler_shard_specs(spec, ranks, tp)
        )
        return sharded_layout(spec, shard_specs), [
            shard_by_hand(checkpoint, spec, shard_spec) for shard_spec in shard_specs
        ]

    kinds = ["trainer", "sampler", "whole"]
    return place(draw(st.sampled_from([*kinds, "files"]))), place(draw(st.sampled_from(kinds)))


@st.composite
def scattered(draw, tensor, ranks):
    """Any grid of boxes, each on any set of ranks, at any offset in a local tensor of its own."""
    boxes = [Box.whole(tuple(tensor.shape))]
    for dim, length in enumerate(tensor.shape):
        edges = sorted({0, length, *draw(st.sets(st.integers(0, length), max_size=2))})
        boxes = [box.along(dim, a, b - a) for box in boxes for a, b in pairwise(edges)]
    shards, held = [], [{} for _ in range(ranks)]
    for number, box in enumerate(boxes):
        for rank in sorted(draw(st.sets(st.integers(0, ranks - 1), min_size=1))):
            margin = draw(st.integers(0, 2))
            held[rank][str(number)] = torch.nn.functional.pad(
                tensor[box.index], [margin] * 2 * tensor.ndim, value=PADDING
            )
            shards.append(Shard(rank, box, str(number), (margin,) * tensor.ndim))
    return Layout({"x": tuple(tensor.shape)}, {"x": tuple(shards)}, {}), held


@SEEDED
@given(placed_models())
def test_between_any_layouts_of_a_model_each_element_is_written_once_with_its_value(placements):
    (source, sources), (target, expected) = placements
    for rank, tensors in enumerate(expected):
        target.check(rank, tensors)
    carry_out(plan(source, target), sources, expected)


@SEEDED
@given(st.data(), st.lists(st.integers(1, 6), min_size=1, max_size=3), st.integers(1, 4), st.integers(1, 40))
def test_between_any_grids_and_in_any_buckets_each_element_is_written_once_with_its_value(data, shape, ranks, capacity):
    tensor = torch.arange(prod(shape), dtype=torch.float32).view(shape)
    (source, sources), (target, expected) = data.draw(scattered(tensor, ranks)), data.draw(scattered(tensor, ranks))
    copies = plan(source, target)
    batches = list(rounds([copy for copy in copies if not copy.is_local], capacity))
    carry_out([copy for copy in copies if copy.is_local] + [c for batch in batches for c in batch], sources, expected)
    for batch in batches:
        for rank in range(ranks):
            assert sum(copy.numel for copy in batch if rank in (copy.source.rank, copy.target.rank)) <= capacity


def test_receivers_that_a_plan_names_in_turn_share_their_rounds():
    def copy(source, target):
        return Copy(Region(source, "a", Box.whole((1,))), Region(target, "a", Box.whole((1,))))

    assert len(rounds([copy(rank, rank + 1) for rank in range(0, 8, 2) for _ in range(5)], capacity=1)) == 5


def test_72b_from_tp4_pp2_to_tp8_sends_no_rank_more_than_it_keeps():
    spec = QWEN_72B
    assert sum(map(prod, checkpoint_shapes(spec).values())) == 72_706_203_648
    started = time.process_time()  # not the clock, which a busy machine would move
    source = sharded_layout(spec, trainer_shard_specs(QWEN_72B, 8, 4, 2))
    target = sharded_layout(spec, sampler_shard_specs(QWEN_72B, 8, 8))
    copies = plan(source, target)
    assert time.process_time() - started < 5

    written = Counter()
    for copy in copies:
        written[copy.target.rank] += copy.numel
    assert written == {rank: sum(map(prod, target.local_shapes[rank].values())) for rank in range(8)}
    assert max(written.values()) < 72_706_203_648 / 8 * 1.001


def test_equal_shard_specs_exchange_nothing():
    spec = make_spec(2, 8192, 29568, heads=64, kv_heads=2, head_dim=128, vocab=32003, tied=False)
    source = sharded_layout(spec, trainer_shard_specs(spec, 8, 4, 1))
    target = sharded_layout(spec, sampler_shard_specs(spec, 8, 4))
    assert all(copy.source == copy.target for copy in plan(source, target))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [({"b": (4,)}, "a is missing; b is unknown"), ({"a": (5,)}, r"a has shape \[5\], not \[4\]")],
)
def test_a_misnamed_or_misshapen_tensor_is_an_error(shapes, message):
    with pytest.raises(LayoutError, match=message):
        plan(unsharded_layout(shapes, {0: shapes}), unsharded_layout({"a": (4,)}, {0: ["a"]}))


@pytest.mark.parametrize(("spans", "message"), [([(0, 3)], "lacks part of a"), ([(0, 2), (1, 2)], "overlap")])
def test_a_source_with_a_gap_is_an_error_even_if_its_sizes_add_up(spans, message):
    shards = tuple(Shard(0, Box((start,), (size,)), "a", (0,)) for start, size in spans)
    with pytest.raises(LayoutError, match=message):
        plan(Layout({"a": (4,)}, {"a": shards}, {}), unsharded_layout({"a": (4,)}, {0: ["a"]}))


def test_tensors_that_differ_from_their_layout_are_an_error():
    with pytest.raises(LayoutError, match="a is missing; b is unknown"):
        unsharded_layout({"a": (4,)}, {0: ["a"]}).check(0, {"b": torch.zeros(4)})
