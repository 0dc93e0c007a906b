import pytest
import torch

from hybrid_grpo.checkpoint.metadata import copy_metadata
from hybrid_grpo.checkpoint.saver import Saver
from hybrid_grpo.checkpoint.weights import write_weights
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.model_layouts import sharded_layout, trainer_seats
from hybrid_grpo.resharding.weights import Weights
from tests.support.ranks import run_ranks
from tests.support.replay import load
from tests.support.sharding import shard_by_hand
from tests.support.tiny import write_tiny_model


def seated_weights(world, model, tp_size, pp_size):
    architecture = ModelSource.open(str(model)).architecture
    seats = trainer_seats(architecture.dims, world.size, tp_size, pp_size)
    tensors = shard_by_hand(dict(load(model).named_parameters()), architecture.dims, seats[world.rank])
    return Weights(sharded_layout(architecture, seats), world.rank, tensors)


def write_small_files(world, model, folder):
    write_weights(folder, seated_weights(world, model, 2, 2), world, bucket_bytes=10_000, file_bytes=100_000)


def save_until_a_rank_fails(world, model, folder):
    weights = seated_weights(world, model, 2, 1)
    saver = Saver(world, folder, model, every=1, last_step=2, bucket_bytes=2**20)
    saver.save(1, weights)
    if world.rank == 1:
        del weights.tensors["model.layers.2.mlp.down_proj.weight"]
    saver.save(2, weights)


def test_ranks_write_several_files_that_transformers_loads_without_padding_or_copies(tmp_path):
    model = write_tiny_model(tmp_path / "model", tie_word_embeddings=True, num_key_value_heads=1)
    (saved := tmp_path / "saved").mkdir()
    run_ranks(4, write_small_files, model, saved)
    copy_metadata(model, saved)
    assert len(list(saved.glob("*.safetensors"))) > 4
    torch.testing.assert_close(load(saved).state_dict(), load(model).state_dict(), atol=0, rtol=0)


def test_a_save_that_fails_leaves_no_checkpoint_and_spares_the_earlier_one(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    (tmp_path / ".checkpoint-1.partial/left-by-an-earlier-run").mkdir(parents=True)
    with pytest.raises(AssertionError, match="Rank 1 failed"):
        run_ranks(2, save_until_a_rank_fails, model, tmp_path)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    assert not (tmp_path / "checkpoint-1/left-by-an-earlier-run").exists()
    torch.testing.assert_close(load(tmp_path / "checkpoint-1").state_dict(), load(model).state_dict(), atol=0, rtol=0)
