from math import prod
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hybrid_grpo.errors import UserError
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import sharded_layout, trainer_shard_specs
from hybrid_grpo.resharding.safetensors_io import StoredTensor, WeightFiles
from tests.support.sharding import PADDING, shard_by_hand
from tests.support.tiny import write_tiny_model


def open_files(folder):
    return WeightFiles.open(folder, ModelSource.open(str(folder)).spec)


def test_a_rank_reads_its_own_slices_of_sharded_files_and_no_others(tmp_path, monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(write_tiny_model(tmp_path / "whole"))
    model.save_pretrained(tmp_path / "sharded", max_shard_size="300KB")
    spec = ModelSource.open(str(tmp_path / "sharded")).spec
    shard_specs = trainer_shard_specs(spec, 4, 2, 2)
    expected = shard_by_hand(model.state_dict(), spec, shard_specs[3])
    weights = Weights(
        sharded_layout(spec, shard_specs), 3, {n: torch.full_like(t, PADDING) for n, t in expected.items()}
    )

    shapes, read = [], StoredTensor.__getitem__

    def recorded(stored, index):
        shapes.append(read(stored, index).shape)
        return read(stored, index)

    monkeypatch.setattr(StoredTensor, "__getitem__", recorded)
    open_files(tmp_path / "sharded").load_into(weights, SimpleNamespace(rank=3, size=4, device="cpu"), 4096)
    torch.testing.assert_close(weights.tensors, expected, atol=0, rtol=0)
    assert sum(map(prod, shapes)) == sum((tensor != PADDING).sum() for tensor in expected.values())
    assert max(map(prod, shapes)) * 4 <= 4096


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda tensors: tensors.update({"score.weight": torch.ones(1)}), "score.weight is unknown"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"has shape \[3\], not \[128\]"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(259, 128)}), '"tie_word_embeddings": false'),
    ],
)
def test_weights_that_do_not_match_the_config_are_refused(tmp_path, damage, message):
    path = write_tiny_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    damage(tensors)
    save_file(tensors, path)
    with pytest.raises(UserError, match=message):
        open_files(tmp_path)


def test_a_truncated_or_missing_file_is_named(tmp_path):
    path = write_tiny_model(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"can't read .*model.safetensors.*again"):
        open_files(tmp_path)
    path.unlink()
    with pytest.raises(UserError, match=r"neither model\.safetensors nor"):
        open_files(tmp_path)
