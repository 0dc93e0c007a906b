"""Scripts that train. Each runs in a process of its own, since a process trains once."""

import json
import os
import signal

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hybrid_grpo import GRPOConfig, GRPOTrainer
from hybrid_grpo.errors import UserError
from tests.support.command import read_lines
from tests.support.ranks import in_fresh_process
from tests.support.replay import assert_replays, load, load_checkpoint
from tests.support.rewards import checksum
from tests.support.tiny import tiny_config, tiny_tokenizer, write_tiny_model

SMALL = {
    "bf16": False,
    "adam_epsilon": 1,  # the update is then proportional to the gradient
    "learning_rate": 0.1,
    "per_device_train_batch_size": 8,
    "num_generations": 4,
    "max_completion_length": 10,
    "max_steps": 2,
    "logging_steps": 1,
    "save_steps": 1,
    "log_completions": True,
}
CHATS = [{"prompt": [{"role": "user", "content": f"Row {i}"}], "number": i} for i in range(5)]
# TRL reads no column but the prompt.
TEXTS = [{"prompt": f"Row {i}", "messages": "unread", "system": "unread"} for i in range(5)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


def same_weights(one, other):
    ours, theirs = one.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name].cpu(), theirs[name].cpu()) for name in ours)


def edited(folder):
    model = load(folder)
    model.model.norm.weight.data *= 1.5
    return model


def train_an_edited_model(folder, run):
    from datasets import Dataset

    model, tokenizer, seen = edited(folder), AutoTokenizer.from_pretrained(folder), []
    tokenizer.chat_template = "Edited. " + tokenizer.chat_template

    def closure(prompts, completions, number, **others):
        seen.extend(zip(prompts, completions, number, strict=True))
        return [len(turns[0]["content"]) for turns in completions]

    config = GRPOConfig(run, **SMALL, beta=0.3, eval_strategy="steps", eval_steps=2)
    rewards = [closure, lambda completion_ids: checksum(completion_ids)]
    trainer = GRPOTrainer(model, rewards, config, Dataset.from_list(CHATS), {"held": CHATS[:1]}, tokenizer)
    config.tensor_model_parallel_size = 2
    with pytest.raises(UserError, match="tensor_model_parallel_size"):
        trainer.train()
    config.tensor_model_parallel_size = None
    result = trainer.train()
    trainer.save_model()

    assert all(prompt == CHATS[number]["prompt"] and turn["role"] == "assistant" for prompt, [turn], number in seen)
    assert trainer.model is model
    assert same_weights(model, load(run / "checkpoint-2"))
    assert (result.global_step, trainer.state.log_history) == (2, read_lines(run / "logging.jsonl"))
    assert "RANK" not in os.environ
    with pytest.raises(UserError, match="has trained already"):
        trainer.train()


def test_a_loaded_model_is_trained_as_it_is_in_memory(folder, tmp_path):
    in_fresh_process(train_an_edited_model, folder, tmp_path)
    args, log = json.loads((tmp_path / "args.json").read_text()), read_lines(tmp_path / "logging.jsonl")
    assert same_weights(load(args["model"]), edited(folder))
    assert same_weights(load(tmp_path), load(tmp_path / "checkpoint-2"))
    assert read_lines(tmp_path / "completions.jsonl")[0]["prompt"].startswith("Edited. ")
    assert [line["step"] for line in log if "eval_reward" in line] == [2]
    (tmp_path / "logging.jsonl").write_text("".join(json.dumps(line) + "\n" for line in log if "loss" in line))
    assert_replays(tmp_path)


def train_adapters(folder, run, resume):
    def stops_the_first_run(completion_ids, trainer_state):
        if not resume and trainer_state.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return checksum(completion_ids)

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = "edited"
    config = GRPOConfig(run, **SMALL, use_vllm=True, beta=0.3)
    trainer = GRPOTrainer(load(folder), stops_the_first_run, config, TEXTS, None, tokenizer, peft_config=LoraConfig())
    try:
        trainer.train(resume_from_checkpoint=resume)
    except SystemExit as stop:
        return stop.code, trainer.state.global_step
    trainer.save_model(run / "final")
    return 0, trainer.state.global_step


def test_adapters_train_with_vllm_and_resume_after_a_stop(folder, tmp_path):
    assert in_fresh_process(train_adapters, folder, tmp_path, False) == (75, 1)
    assert in_fresh_process(train_adapters, folder, tmp_path, True) == (0, 2)
    assert_replays(tmp_path)
    assert {line["prompt"] for line in read_lines(tmp_path / "completions.jsonl")} <= {row["prompt"] for row in TEXTS}
    assert not (tmp_path / "initial-model").exists()
    saved = [tmp_path / "final", tmp_path / "checkpoint-2"]
    for path in saved:
        assert json.loads((path / "adapter_config.json").read_text())["base_model_name_or_path"] == str(folder)
        assert AutoTokenizer.from_pretrained(path).chat_template == "edited"
    assert same_weights(*(load_checkpoint({"tuner_type": "lora", "model": folder}, path) for path in saved))


def train_with_a_judge(folder, run):
    judge = AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1))
    config = GRPOConfig(run, **SMALL | {"max_steps": 1})
    trainer = GRPOTrainer(folder, judge, config, TEXTS, reward_processing_classes=tiny_tokenizer())
    trainer.train()
    assert same_weights(trainer.model, load(run / "checkpoint-1"))
    assert not same_weights(trainer.model, load(folder))
    for line in read_lines(run / "completions.jsonl"):
        ids = tiny_tokenizer()(line["prompt"] + line["completion"], return_tensors="pt")["input_ids"]
        assert line["reward"] == pytest.approx(judge(ids).logits.item(), abs=1e-5)


def test_a_model_by_name_trains_on_a_loaded_reward_model(folder, tmp_path):
    in_fresh_process(train_with_a_judge, folder, tmp_path)


def train_in_mixed_precision(folder, run, device):
    model, held = load(folder).to(device), []

    def notes_the_device(completion_ids):
        held.append(model.device.type)
        return checksum(completion_ids)

    GRPOTrainer(model, notes_the_device, GRPOConfig(run, **SMALL | {"bf16": True}), CHATS).train()
    masters = {}
    for path in (run / "checkpoint-2/training_state/master").glob("*.safetensors"):
        masters |= load_file(path)
    assert (set(held), model.device.type, model.dtype) == ({"cpu"}, device, torch.float32)
    assert all(torch.equal(tensor.cpu(), masters[name]) for name, tensor in model.named_parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_float32_model_waits_on_the_host_and_gets_the_master_weights(folder, tmp_path, device):
    in_fresh_process(train_in_mixed_precision, folder, tmp_path, device)
