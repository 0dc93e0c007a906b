"""LoRA runs equal PEFT on the same completions, on every layout and however the engines take turns."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.command import layout, read_lines, train
from tests.support.replay import assert_replays, load
from tests.support.tiny import write_tiny_model

LORA = {"tuner_type": "lora", "lora_rank": 5, "lora_alpha": 7, "gradient_checkpointing": True}  # vLLM has no rank 5
TIED = {"tie_word_embeddings": True}
# name: (family, flags, changes to config.json)
LAYOUTS = {
    "one-rank": ("llama", layout(1, vllm_tp=1), TIED),
    "tp2": ("qwen2", layout(2, tp=2, vllm_tp=2), {}),
    "pp2": ("qwen3", layout(2, pp=2, vllm_tp=2), TIED),
    "dp2": ("qwen3", layout(2, vllm_tp=1), {}),
    "tp2-pp2": ("qwen2", layout(4, tp=2, pp=2, vllm_tp=2, sequence_parallel=True), {}),
}
EDGES = {
    "transformers-shares": ("qwen2", layout(1, gradient_checkpointing=False), {}),
    "transformers-beside-tp2-sp": ("qwen3", layout(2, tp=2, sequence_parallel=True, loss_backend="triton"), TIED),
    "copied-kv-heads": ("qwen2", layout(4, tp=2, vllm_tp=4), {"num_key_value_heads": 1}),
    "q-v-and-down-alone": ("llama", layout(2, tp=2, vllm_tp=2, target_modules=["q_proj", "v_proj", "down_proj"]), {}),
    "overlapped-tp": ("qwen2", layout(2, tp=2, sequence_parallel=True, tp_comm_overlap=True), {}),
    "offloaded": ("llama", layout(2, tp=2, vllm_tp=1, sleep_level=2, offload_model=True, offload_optimizer=True), {}),
}


def adapter(run, step):
    return load_file(run / f"checkpoint-{step}/adapter_model.safetensors")


@pytest.mark.parametrize("sleep_level", [0, 1, 2])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_trains_as_peft_would_at_each_sleep_level(tmp_path, name, sleep_level):
    family, flags, changes = LAYOUTS[name]
    model = write_tiny_model(tmp_path / "model", family, **changes)
    assert_replays(train(model, tmp_path, **LORA | flags, sleep_level=sleep_level))


@pytest.mark.parametrize("name", EDGES)
def test_awkward_cases_train_as_peft_would(tmp_path, name):
    family, flags, changes = EDGES[name]
    assert_replays(train(write_tiny_model(tmp_path / "model", family, **changes), tmp_path, **LORA | flags))


@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_another_model_can_be_the_reference(tmp_path, tuner):
    model, reference = write_tiny_model(tmp_path / "model"), write_tiny_model(tmp_path / "reference", seed=1)
    run = train(model, tmp_path, ref_model=reference, tuner_type=tuner, offload_model=True, **layout(2, pp=2))
    assert_replays(run)
    assert read_lines(run / "logging.jsonl")[0]["kl"] > 0.1


def test_a_is_drawn_as_peft_draws_it_and_follows_from_the_seed_alone(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    flags = LORA | {"max_steps": 1, "lora_rank": 32}
    runs = {"one": layout(1), "split": layout(4, tp=2, pp=2), "reseeded": layout(1, seed=1)}
    one, split, reseeded = (adapter(train(model, tmp_path / name, **flags | runs[name]), 1) for name in runs)
    factors = [name for name in one if "lora_A" in name]
    assert len({one[name].sum().item() for name in factors}) == 3 * 7
    for name in factors:
        assert torch.equal(one[name], split[name])
        assert not torch.equal(one[name], reseeded[name])
        uniform = one[name] * one[name].shape[1] ** 0.5  # on (-1, 1)
        assert 0.99 < uniform.abs().max() <= 1
        assert uniform.std().item() == pytest.approx(3**-0.5, rel=0.05)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_recomputation_drops_what_the_forward_pass_dropped(tmp_path, sequence_parallel):
    model = write_tiny_model(tmp_path / "model")
    flags = LORA | layout(2, tp=2, sequence_parallel=sequence_parallel, lora_dropout=0.5)
    runs = {"kept": {"gradient_checkpointing": False}, "recomputed": {}, "whole": {"lora_dropout": 0}}
    kept, recomputed, whole = (adapter(train(model, tmp_path / name, **flags | runs[name]), 3) for name in runs)
    torch.testing.assert_close(recomputed, kept, atol=1e-7, rtol=0)
    assert all(not torch.allclose(kept[name], whole[name], atol=1e-6, rtol=0) for name in kept)


def test_peft_loads_the_checkpoint_which_names_its_base_and_holds_the_tokenizer(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    checkpoint = train(model, tmp_path, **LORA, max_steps=1, target_modules=["o_proj"]) / "checkpoint-1"
    checkpoint = shutil.move(checkpoint, tmp_path / "moved")
    config = json.loads((checkpoint / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["target_modules"]) == (5, 7, ["o_proj"])
    assert (checkpoint / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()
    ids = torch.arange(9)[None]
    expected = PeftModel.from_pretrained(load(model), checkpoint)(ids).logits
    loaded = AutoModelForCausalLM.from_pretrained(checkpoint)  # transformers finds the base by itself
    torch.testing.assert_close(loaded(ids).logits, expected)
    assert not torch.allclose(load(model)(ids).logits, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_cuda_run_trains_as_peft_would(tmp_path, dropout):
    flags = LORA | layout(1, offload_model=True, offload_optimizer=True, lora_dropout=dropout)
    run = train(write_tiny_model(tmp_path / "model"), tmp_path, **flags)
    if dropout:
        assert all(line["grad_norm"] > 0 for line in read_lines(run / "logging.jsonl"))
    else:
        assert_replays(run)
