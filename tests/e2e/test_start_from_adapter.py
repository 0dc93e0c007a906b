"""Runs that start from a PEFT adapter, or have one in their reference, equal PEFT on the same completions."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.command import hybrid_grpo, layout, read_lines, train, train_words
from tests.support.replay import assert_replays, load
from tests.support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, and two adapters for it whose factors are all random."""
    folder = tmp_path_factory.mktemp("adapters")
    model = write_tiny_model(folder / "model")
    configs = {
        "sft": LoraConfig(r=3, lora_alpha=1, use_rslora=True, target_modules=["q_proj", "v_proj", "down_proj"]),
        "other": LoraConfig(r=2, lora_alpha=1, target_modules="all-linear"),
    }
    torch.manual_seed(0)
    for name, config in configs.items():
        config.init_lora_weights = False
        get_peft_model(load(model), config).save_pretrained(folder / name)
    return folder


def test_a_run_from_an_adapter_that_is_also_its_reference_replays_and_resumes(folder, tmp_path):
    flags = {"tuner_type": "lora", "adapters": folder / "sft", "ref_adapters": folder / "sft"}
    train(folder / "model", tmp_path, max_steps=2, **flags, **layout(4, tp=2, pp=2, vllm_tp=2, sequence_parallel=True))
    run = train(folder / "model", tmp_path, resume_from_checkpoint="auto", **flags)
    assert_replays(run)
    assert [line["kl"] > 1e-9 for line in read_lines(run / "logging.jsonl")] == [False, True, True]
    saved = json.loads((run / "checkpoint-3/adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], saved["use_rslora"]) == (3, 1, True)


def test_without_ref_adapters_the_reference_is_the_base_and_a_server_takes_the_scale(folder, servers, tmp_path):
    flags = {"tuner_type": "lora", "adapters": folder / "sft", "lora_rank": 16, "max_steps": 2}
    outcome = hybrid_grpo(train_words(folder / "model", tmp_path, **flags, **servers().flags))
    assert "--lora_rank has no effect: --adapters has 3" in outcome.output
    assert "The KL reference is --model alone" in outcome.output
    assert_replays(tmp_path / "run")


@pytest.mark.parametrize("flags", [{"offload_model": True}, {"tuner_type": "lora", "use_rslora": True}], ids=str)
def test_the_reference_may_have_an_adapter_of_another_shape(folder, tmp_path, flags):
    assert_replays(
        train(folder / "model", tmp_path, ref_adapters=folder / "other", max_steps=2, **flags, **layout(2, tp=2))
    )


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"adapters": "sft"}, "needs --tuner_type lora"),
        ({"adapters": "model", "tuner_type": "lora"}, "has no adapter_config.json"),
        ({"ref_adapters": "missing"}, "has no adapter_config.json"),
        ({"model": "sft"}, "To start from it, pass --model "),
    ],
)
def test_a_mistake_names_its_fix(folder, tmp_path, flags, phrase):
    flags = {name: value if name == "tuner_type" else folder / value for name, value in flags.items()}
    outcome = hybrid_grpo(train_words(folder / "model", tmp_path, **flags))
    assert (outcome.status, phrase in outcome.output) == (2, True), outcome.output
