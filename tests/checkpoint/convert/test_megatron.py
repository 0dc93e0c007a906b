import json
import os
import pickle

import pytest
import torch
from safetensors.torch import save_file

from hybrid_grpo.checkpoint.convert import conversion, megatron, source, torch_dist
from hybrid_grpo.errors import UserError
from tests.checkpoint.convert.folders import TOKENS, assert_same_bits, convert, logits_of, tensors_of
from tests.support.ranks import run_ranks
from tests.support.replay import load
from tests.support.tiny import FAMILIES, VOCAB, write_tiny_model

MODELS = [("llama", False), ("qwen2", True), ("qwen3", False)]


@pytest.fixture
def small_pieces(monkeypatch):
    """As with a large model: several files, several chunks of a tensor, and several reads of a chunk."""
    monkeypatch.setattr(conversion, "FILE_BYTES", 300_000)
    monkeypatch.setattr(torch_dist, "FILE_BYTES", 300_000)
    monkeypatch.setattr(megatron, "CHUNK_BYTES", 50_000)
    monkeypatch.setattr(source, "BUCKET_BYTES", 7_000)


@pytest.fixture
def checkpoint(tmp_path):
    return convert(write_tiny_model(tmp_path / "hf"), tmp_path / "megatron", "--to", "megatron")


def logits_from_stock(world, model, iteration, ep_size=1):
    from tests.support.stock import load_stock, stock_logits, stock_model

    stock = stock_model(world, model, world.size // ep_size, ep_size=ep_size)
    load_stock(stock, iteration)
    return stock_logits(stock, TOKENS)[..., :VOCAB]


def save_from_stock(world, model, iteration, tp_size, pp_size, metadata):
    from tests.support.stock import save_stock, stock_model

    stock = stock_model(world, model, tp_size, pp_size, ep_size=world.size // (tp_size * pp_size))
    torch.manual_seed(world.rank)
    for name, parameter in stock.named_parameters():
        parameter.data.normal_(float("norm" in name), 0.1)
    save_stock(stock, iteration, metadata)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tied", [False, True])
def test_to_megatron_and_back_gives_the_same_bits_and_files(tmp_path, small_pieces, family, tied):
    model = write_tiny_model(tmp_path / "hf", family, tie_word_embeddings=tied)
    there = convert(model, tmp_path / "megatron", "--to", "megatron")
    back = convert(there, tmp_path / "back", "--to", "hf")
    assert len(list(there.glob("release/*.distcp"))) > 2 < len(list(back.glob("*.safetensors")))
    assert_same_bits(tensors_of(back), tensors_of(model))
    assert_same_bits(load(back).state_dict(), load(model).state_dict())
    for path in set(model.iterdir()) - {model / "model.safetensors"}:
        assert (back / path.name).read_bytes() == path.read_bytes()


def test_each_tensor_keeps_its_own_dtype(tmp_path):
    model = write_tiny_model(tmp_path / "hf")
    mixed = {name: tensor if "norm" in name else tensor.bfloat16() for name, tensor in tensors_of(model).items()}
    save_file(mixed, model / "model.safetensors")
    there = convert(model, tmp_path / "megatron", "--to", "megatron")
    assert_same_bits(tensors_of(convert(there / "release", tmp_path / "back")), mixed)


@pytest.mark.parametrize(("family", "tied"), MODELS)
@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_stock_model_loads_it_and_gives_the_logits_of_transformers(tmp_path, small_pieces, family, tied, tp_size):
    model = write_tiny_model(tmp_path / "hf", family, tie_word_embeddings=tied)
    there = convert(model, tmp_path / "megatron", "--to", "megatron")
    iteration = there / (there / "latest_checkpointed_iteration.txt").read_text()
    for logits in run_ranks(tp_size, logits_from_stock, model, iteration):
        torch.testing.assert_close(logits, logits_of(load(model)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "tied", "tp_size", "pp_size", "metadata"),
    [
        ("qwen2", True, 2, 2, {}),
        ("qwen3", False, 2, 1, {"singleton_local_shards": True}),
        ("llama", False, 1, 2, {"non_homogeneous_layers": True}),
    ],
)
def test_what_stock_megatron_saved_gives_its_logits_in_transformers(tmp_path, family, tied, tp_size, pp_size, metadata):
    model = write_tiny_model(tmp_path / "hf", family, tie_word_embeddings=tied, num_hidden_layers=4)
    (model / "model.safetensors").unlink()
    (iteration := tmp_path / "run/iter_0000012").mkdir(parents=True)
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("12\n")
    run_ranks(tp_size * pp_size, save_from_stock, model, iteration, tp_size, pp_size, metadata)
    with pytest.raises(UserError, match="Give --model"):
        convert(tmp_path / "run", tmp_path / "back")
    back = convert(tmp_path / "run", tmp_path / "back", "--model", model)
    [expected] = run_ranks(1, logits_from_stock, model, iteration)
    torch.testing.assert_close(logits_of(load(back)), expected, atol=1e-4, rtol=0)


def test_a_mixture_of_experts_loads_into_a_stock_model_at_ep2_and_comes_back(tmp_path, small_pieces):
    model = write_tiny_model(tmp_path / "hf", "qwen3_moe")
    there = convert(model, tmp_path / "megatron", "--to", "megatron")
    for logits in run_ranks(2, logits_from_stock, model, there / "release", 2):
        torch.testing.assert_close(logits, logits_of(load(model)), atol=1e-4, rtol=0)
    assert_same_bits(tensors_of(convert(there, tmp_path / "back")), tensors_of(model))
    saved = torch_dist.read_index(there / "release")
    norms = [
        saved[f"decoder.layers.{key}weight"].read() for key in ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
    ]
    assert torch.equal(*norms)  # Transformer Engine's spec asks for the first, and the local one for the second


@pytest.mark.parametrize("metadata", [{}, {"singleton_local_shards": True}], ids=["stacked", "one-by-one"])
def test_experts_that_stock_megatron_saved_at_ep2_give_its_logits_in_transformers(tmp_path, metadata):
    model = write_tiny_model(tmp_path / "hf", "qwen3_moe")
    (iteration := tmp_path / "iter_0000001").mkdir()
    run_ranks(2, save_from_stock, model, iteration, 1, 1, metadata)
    back = convert(iteration, tmp_path / "back", "--model", model)
    [expected] = run_ranks(1, logits_from_stock, model, iteration)
    torch.testing.assert_close(logits_of(load(back)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2}, "decoder.layers.2.* is unknown"),
        ({"tie_word_embeddings": True}, "output_layer.weight is unknown"),
        ({"vocab_size": 500}, r"word_embeddings.weight has shape \[384, 128\], not \[500, 128\]"),
    ],
)
def test_another_models_config_is_refused(tmp_path, checkpoint, changes, message):
    with pytest.raises(UserError, match=message):
        convert(checkpoint, tmp_path / "back", "--model", write_tiny_model(tmp_path / "other", **changes))


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("damage", [cut_short, zero, os.unlink])
@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata"])
def test_a_damaged_file_is_named_and_nothing_is_left(tmp_path, checkpoint, name, damage):
    damage(checkpoint / "release" / name)
    with pytest.raises(UserError, match=f"release/{name}"):
        convert(checkpoint, tmp_path / "back")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hf", "megatron"]


class MakesAFolder:
    """A pickle that shows whether it was run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_code_in_the_index_is_refused_and_not_run(tmp_path, checkpoint):
    path = checkpoint / "release/.metadata"
    index = pickle.loads(path.read_bytes())
    index.planner_data = MakesAFolder(tmp_path / "ran")
    path.write_bytes(pickle.dumps(index))
    with pytest.raises(UserError, match=r"asks to run posix\.mkdir"):
        convert(checkpoint, tmp_path / "back")
    assert not (tmp_path / "ran").exists()


def test_code_in_a_chunk_is_refused_and_not_run(tmp_path):
    torch.save(MakesAFolder(tmp_path / "ran"), path := tmp_path / "chunk")
    with pytest.raises(UserError, match="holds no tensor"):
        torch_dist.Chunk(torch_dist.Box.whole((1,)), path, 0, path.stat().st_size).read()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("latest", "message"), [("7", "says '7'"), ("", "says ''"), ("5", "legacy format")])
def test_a_tracker_that_points_to_nothing_readable_is_explained(tmp_path, latest, message):
    (tmp_path / "run/iter_0000005/mp_rank_00").mkdir(parents=True)
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text(latest)
    with pytest.raises(UserError, match=message):
        convert(tmp_path / "run", tmp_path / "back")


def test_a_cast_reaches_the_weights_and_the_config(tmp_path, checkpoint):
    back = convert(checkpoint, tmp_path / "back", "--torch_dtype", "bfloat16")
    assert_same_bits(tensors_of(back), {name: t.bfloat16() for name, t in tensors_of(tmp_path / "hf").items()})
    assert json.loads((back / "config.json").read_text())["dtype"] == "bfloat16"
