import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid_grpo.models.config import describe
from hybrid_grpo.resharding.model_layouts import (
    flat_layout,
    flat_views,
    sharded_layout,
    trainer_shard_specs,
    unsharded_layout,
)
from hybrid_grpo.resharding.plan import plan
from tests.support.sharding import numbered_checkpoint, shard_by_hand
from tests.support.tiny import tiny_config

SPEC = describe(tiny_config(num_hidden_layers=1, hidden_size=16, intermediate_size=6, num_key_value_heads=1))


@given(st.data())
@settings(max_examples=25, deadline=None, derandomize=True)
def test_runs_cut_anywhere_add_up_to_the_checkpoint(data):
    whole, shard_specs = numbered_checkpoint(SPEC), trainer_shard_specs(SPEC, 6, 2, 1)
    layout = sharded_layout(SPEC, shard_specs)
    spans, views = [{} for _ in shard_specs], []
    local = [shard_by_hand(whole, SPEC, shard_spec) for shard_spec in shard_specs]
    for name, tensor in local[0].items():
        cuts = [0, *sorted(data.draw(st.integers(0, tensor.numel())) for _ in range(2)), tensor.numel()]
        for rank in range(6):
            if span := range(cuts[rank // 2], cuts[rank // 2 + 1]):
                spans[rank][name] = span
    for rank, held in enumerate(spans):
        runs = {name: local[rank][name].flatten()[span.start : span.stop] for name, span in held.items()}
        views.append(flat_views(layout.local_shapes[rank], held, runs))

    joined = {name: torch.full_like(tensor, torch.nan) for name, tensor in whole.items()}
    for copy in plan(flat_layout(layout, spans), unsharded_layout(layout.shapes, {0: whole})):
        joined[copy.target.name][copy.target.box.index] = views[copy.source.rank][copy.source.name][
            copy.source.box.index
        ]
    torch.testing.assert_close(joined, whole, atol=0, rtol=0)
