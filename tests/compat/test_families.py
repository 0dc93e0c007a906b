"""Models whose objects, files and specs name their tensors differently: vision-language models, and GLM-4.5."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from hybrid_grpo import GRPOConfig, GRPOTrainer
from hybrid_grpo.compat import trl_models
from hybrid_grpo.hub import copy_model
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.peft_io import AdapterFolder, write_adapter_config
from tests.compat.test_scripts import CHATS, SMALL, same_weights
from tests.support.ranks import in_fresh_process
from tests.support.replay import load
from tests.support.rewards import checksum
from tests.support.tiny import tiny_tokenizer, write_tiny_model


def on_disk(model, run):
    settings = GRPOTrainer(model, checksum, GRPOConfig(run, **SMALL), CHATS)._settings()
    return trl_models.on_disk(model, tiny_tokenizer(), settings)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "gemma3", "glm4_moe", "phi3"])
def test_a_loaded_model_is_compared_with_its_files_and_takes_a_checkpoint(family, tmp_path):
    folder, trained = write_tiny_model(tmp_path / "model", family), write_tiny_model(tmp_path / "trained", family, 1)
    model = load(folder)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("vis" not in name and "projector" not in name)
    assert on_disk(model, tmp_path / "run") == (str(folder), None)
    assert trl_models.holds(model, folder)
    assert not trl_models.holds(model, trained)

    trl_models.with_trained_weights(model, trained)
    for name, parameter in load(trained).named_parameters():
        assert torch.equal(model.get_parameter(name), parameter) == model.get_parameter(name).requires_grad, name
    copy, _ = on_disk(model, tmp_path / "run")
    assert same_weights(load(copy), model)
    assert trl_models.holds(model, Path(copy))


def test_a_changed_router_bias_is_trained_with(tmp_path):
    model = load(write_tiny_model(tmp_path / "model", "glm4_moe"))
    model.model.layers[1].mlp.gate.e_score_correction_bias[0] += 1
    assert same_weights(load(on_disk(model, tmp_path / "run")[0]), model)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "gemma3"])
def test_an_adapter_fits_the_class_that_the_script_loaded(family, tmp_path):
    """AutoModelForCausalLM leaves out Qwen3.5's tower, and Gemma 3's tower has a q_proj too."""
    folder, config = write_tiny_model(tmp_path / "model", family), LoraConfig(target_modules=["q_proj"])
    name, adapter = on_disk(get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config), tmp_path / "run")
    source = ModelSource.open(name)
    assert trl_models.holds(AutoModelForCausalLM.from_pretrained(folder), source.folder)

    write_adapter_config(
        Path(adapter), AdapterFolder.at(Path(adapter)).open(source.spec)[0], name
    )  # as in a checkpoint
    model = trl_models.with_trained_weights(AutoModelForCausalLM.from_pretrained(folder), Path(adapter))
    assert trl_models.holds(model, Path(adapter))


def train_in_full(folder, run):
    trainer = GRPOTrainer(folder, checksum, GRPOConfig(run, **SMALL | {"max_steps": 1}), CHATS)
    trainer.train()
    trainer.save_model(run / "saved")
    trained = load(run / "checkpoint-1")
    assert same_weights(load(run / "saved"), trained)
    assert same_weights(trainer.model, trained)
    assert not same_weights(load(folder), trained)


def test_a_named_vision_language_model_is_saved_with_its_tower(tmp_path):
    in_fresh_process(train_in_full, write_tiny_model(tmp_path / "model", "qwen3_5"), tmp_path / "run")


def test_an_adapter_that_is_saved_beside_its_base_leaves_the_base(tmp_path):
    folder = write_tiny_model(tmp_path / "model")
    weights = (folder / "model.safetensors").read_bytes()
    get_peft_model(load(folder), LoraConfig()).save_pretrained(tmp_path / "adapter")
    copy_model(tmp_path / "adapter", folder)
    assert AdapterFolder.at(folder)
    assert (folder / "model.safetensors").read_bytes() == weights


def train_by_name(folder, run):
    lora = LoraConfig(target_modules="all-linear")
    trainer = GRPOTrainer(folder, checksum, GRPOConfig(run, **SMALL | {"max_steps": 1}), CHATS, peft_config=lora)
    trainer.train()
    trained = PeftModel.from_pretrained(load(folder), run / "checkpoint-1")
    assert same_weights(trainer.model, trained)
    assert all(value.any() for name, value in trained.named_parameters() if "lora_B" in name)
    trainer.save_model(run / "saved")
    assert same_weights(PeftModel.from_pretrained(load(folder), run / "saved"), trained)


def test_a_named_vision_language_model_gets_its_trained_adapter_and_keeps_its_processor(tmp_path):
    folder = write_tiny_model(tmp_path / "model", "qwen3_5")
    (folder / "preprocessor_config.json").write_text("{}")
    in_fresh_process(train_by_name, folder, tmp_path / "run")
    assert (tmp_path / "run/saved/preprocessor_config.json").is_file()
