import pytest
import torch

from hybrid_grpo.resharding.model_layouts import sampler_shard_specs, sharded_layout, trainer_shard_specs
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.transfer import Transfer
from tests.support.allocations import Allocations
from tests.support.ranks import run_ranks
from tests.support.sharding import PADDING, make_spec, numbered_checkpoint, shard_by_hand

SPEC = make_spec(
    layers=3,
    hidden=12,
    intermediate=8,
    heads=4,
    kv_heads=2,
    head_dim=2,
    vocab=70,
    tied=True,
    qkv_bias=True,
    qk_norm=True,
)


def reshard(world, trainer_tp, trainer_pp, sampler_tp, bucket_bytes):
    shard_specs = (
        trainer_shard_specs(SPEC, world.size, trainer_tp, trainer_pp),
        sampler_shard_specs(SPEC, world.size, sampler_tp),
    )
    source, expected = (shard_by_hand(numbered_checkpoint(SPEC), SPEC, side[world.rank]) for side in shard_specs)
    target = {name: torch.where(tensor == PADDING, PADDING, torch.nan) for name, tensor in expected.items()}
    transfer = Transfer(plan(*(sharded_layout(SPEC, side) for side in shard_specs)), world, torch.float32, bucket_bytes)
    with Allocations() as allocations:
        transfer.run(source, target)
    torch.testing.assert_close(target, expected, atol=0, rtol=0)
    return allocations.total


@pytest.mark.parametrize(
    ("sizes", "bucket_bytes"),
    [((2, 2, 4), 44), ((4, 1, 1), 500), ((1, 2, 2), 2**20)],
    ids=["bucket-under-a-row", "bucket-under-a-tensor", "one-round"],
)
def test_real_ranks_replace_every_nan_and_allocate_one_bucket_at_most(sizes, bucket_bytes):
    assert all(0 < allocated <= bucket_bytes for allocated in run_ranks(4, reshard, *sizes, bucket_bytes))
