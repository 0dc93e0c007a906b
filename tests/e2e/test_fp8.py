"""LoRA on an FP8 base equals PEFT on the widened weights, and the base is shared with the sampler or sent once."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from tests.support.command import hybrid_grpo, layout, read_lines, train, train_words
from tests.support.fp8 import FP8, widened_tensors, write_fp8_model
from tests.support.ranks import in_fresh_process
from tests.support.replay import assert_replays, load
from tests.support.rewards import checksum
from tests.support.tiny import write_tiny_model

LORA = {"tuner_type": "lora", "lora_rank": 4, "max_steps": 2, "global_batch_size": 8, "max_completion_length": 6}
ROWS = {"quant_method": "fp8"}
TOKENS = torch.arange(8)[None]
EP_2 = {"expert_model_parallel_size": 2, "sequence_parallel": True}
# name: (family, flags, whether the weights are shared). Without --quant_method, the model is a block-FP8 checkpoint.
RUNS = {
    "blocks-tp2": ("qwen3", layout(2, tp=2, vllm_tp=2, target_modules=["q_proj", "down_proj"]), True),
    "blocks-experts-ep2": ("qwen3_moe", layout(2, tp=2, vllm_tp=2, **EP_2), True),
    "blocks-experts-pp2": ("qwen3_moe", layout(2, pp=2, vllm_tp=2, sleep_level=1, offload_model=True), False),
    "rows-hybrid-experts-ep2": ("qwen3_5_moe", layout(2, tp=2, vllm_tp=2, **EP_2, **ROWS), True),
    "rows-experts-transformers": ("qwen3_moe", layout(1, gradient_checkpointing=True, **ROWS), True),
}


def assert_sends_the_base(run, times):
    adapter = sum(tensor.nbytes for tensor in load_file(run / "checkpoint-1/adapter_model.safetensors").values())
    ranks = 2  # at most, and a replicated factor goes to each
    assert sum(line["sync/bytes"] > ranks * adapter for line in read_lines(run / "logging.jsonl")) == times


@pytest.mark.parametrize("name", RUNS)
def test_each_layout_trains_as_peft_would_on_the_widened_weights(tmp_path, name):
    family, flags, is_shared = RUNS[name]
    model = (write_tiny_model if "quant_method" in flags else write_fp8_model)(tmp_path / "model", family)
    run = train(model, tmp_path, **LORA | flags)
    assert_replays(run)
    assert_sends_the_base(run, times=0 if is_shared else 1)


def test_a_run_resumes_on_another_layout_but_not_on_another_base(tmp_path):
    model, reference = write_tiny_model(tmp_path / "model"), write_tiny_model(tmp_path / "reference", seed=1)
    flags = LORA | {"ref_model": reference, "resume_from_checkpoint": "auto"}  # the reference is not quantised
    run = train(model, tmp_path, **flags | ROWS | layout(1, vllm_tp=1))
    shutil.rmtree(run / "checkpoint-2")
    refused = hybrid_grpo(train_words(model, tmp_path, **flags))
    assert refused.status == 2 and "was trained with --quant_method fp8" in refused.output
    assert_replays(train(model, tmp_path, **flags | ROWS | layout(2, pp=2)))


def test_the_adapter_of_a_checkpoint_is_evaluated_and_merged_into_a_bfloat16_model(tmp_path):
    model = write_fp8_model(tmp_path / "model")
    run = train(model, tmp_path, ref_model=write_fp8_model(tmp_path / "reference", seed=1), **LORA)
    assert_replays(run)
    adapter, merged = run / "checkpoint-2", tmp_path / "merged"

    outcome = hybrid_grpo(["convert", adapter, merged, "--merge_lora", "true"])
    assert outcome.status == 0, outcome.output
    config, tensors = json.loads((merged / "config.json").read_text()), load_file(merged / "model.safetensors")
    assert "quantization_config" not in config and config["dtype"] == "bfloat16"
    expected = PeftModel.from_pretrained(load(model), adapter).merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(tensors, dict(expected), rtol=2**-7, atol=0)
    assert sum((tensors[name] != expected[name]).sum() for name in tensors) < 50  # float32 sums in another order

    words = ["eval", "--val_dataset", tmp_path / "prompts.jsonl", "--reward_funcs", "format", "--temperature", 0]
    words += ["--max_completion_length", 6, "--log_completions", "true", "--model", adapter]
    outputs = []
    for use_vllm in ("true", "false"):
        outcome = hybrid_grpo([*words, "--use_vllm", use_vllm])
        assert outcome.status == 0, outcome.output
        outputs.append([line for line in outcome.output.splitlines() if '"completions"' in line and '"row"' in line])
    assert outputs[0] == outputs[1] != []


def test_a_server_takes_the_base_in_fp8(tmp_path):
    run = train(write_tiny_model(tmp_path / "model"), tmp_path, **LORA | ROWS, vllm_device="cpu")
    assert_replays(run)
    assert_sends_the_base(run, times=1)


def train_in_a_script(folder):
    from peft import LoraConfig

    from hybrid_grpo import GRPOConfig, GRPOTrainer

    sizes = {"max_steps": 1, "num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 4}
    config = GRPOConfig(str(folder / "run"), learning_rate=0.01, report_to="none", **sizes)
    rows = [{"prompt": "Row 1"}]
    trainer = GRPOTrainer(str(folder / "model"), checksum, config, rows, peft_config=LoraConfig(r=4))
    trainer.train()
    with torch.no_grad():
        return trainer.model(TOKENS).logits, trainer.evaluate(rows)


def test_a_script_gets_its_adapter_on_the_widened_model(tmp_path):
    model = write_fp8_model(tmp_path / "model")
    logits, metrics = in_fresh_process(train_in_a_script, tmp_path)
    expected = PeftModel.from_pretrained(load(model), tmp_path / "run/checkpoint-1")(TOKENS).logits
    torch.testing.assert_close(logits, expected)
    assert "eval_reward" in metrics


def test_a_vision_language_checkpoint_with_a_draft_head_in_fp8(tmp_path):
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "num_hidden_layers": 3}
    model, draft = write_fp8_model(tmp_path / "model", "qwen3_5", **sizes), "mtp.layers.0.mlp.up_proj.weight"
    tensors = {draft: torch.ones(128, 256).to(FP8), f"{draft}_scale_inv": torch.tensor([[2.0, 3.0]])}
    save_file(load_file(model / "model.safetensors") | tensors, model / "model.safetensors", {"format": "pt"})
    assert_replays(train(model, tmp_path, **LORA | layout(1, vllm_tp=1)))

    outcome = hybrid_grpo(["convert", model, tmp_path / "wide"])
    assert outcome.status == 0, outcome.output
    found = {name: each for file in (tmp_path / "wide").glob("*.safetensors") for name, each in load_file(file).items()}
    expected = widened_tensors(model)
    assert found.keys() == expected.keys() and found[draft].dtype == torch.bfloat16
    assert all(torch.equal(tensor, expected[name].to(tensor.dtype)) for name, tensor in found.items())
