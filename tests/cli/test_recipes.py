"""Whole commands as ms-swift's users write them, with its flags and defaults, train."""

import json
import shlex

import pytest

from tests.support.command import hybrid_grpo, read_lines
from tests.support.tiny import write_tiny_model

BASE = """rlhf --rlhf_type grpo --use_hf --model model --dataset 'sums.jsonl#12' --torch_dtype bfloat16
    --num_generations 3 --max_completion_length 24 --max_steps 2 --report_to none --output_dir run"""
PLUGIN = """
from swift.plugin.orm import ORM, orms

class Letters(ORM):
    def __call__(self, completions, **others):
        return [sum(map(str.isalpha, text)) for text in completions]

orms["letters"] = Letters
"""
RECIPES = {
    "full with vLLM": """--train_type full --deepspeed zero3 --use_vllm true --vllm_device auto --vllm_max_model_len 256
        --reward_funcs letters accuracy format cosine repetition --system system.txt --eval_steps 50
        --per_device_eval_batch_size 3 --warmup_ratio 0.1 --save_total_limit 1 --dataloader_num_workers 2""",
    "LoRA with DAPO and CHORD": """--loss_type bnpo --dynamic_sample true --overlong_filter true --epsilon_high 0.3
        --reward_funcs letters soft_overlong --chord_sft_dataset sums.jsonl --gradient_accumulation_steps 4""",
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_two_steps(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_model(tmp_path / "model", num_hidden_layers=1)
    rows = ({"problem": f"{i} + 2?", "solution": str(i + 2)} for i in range(20))
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "system.txt").write_text("Be brief.")
    (tmp_path / "plugin.py").write_text(PLUGIN)
    outcome = hybrid_grpo(shlex.split(f"{BASE} --external_plugins plugin.py {RECIPES[recipe]}"))
    assert outcome.status == 0, outcome.output
    steps = [line for line in read_lines(tmp_path / "run/logging.jsonl") if "loss" in line]
    assert [(line["step"], line["grad_norm"] > 0) for line in steps] == [(1, True), (2, True)]
    assert (tmp_path / "run/checkpoint-2/adapter_config.json").exists() == recipe.startswith("LoRA")


def test_a_megatron_swift_command_trains_with_its_batch_sizes_and_schedule(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_model(tmp_path / "model", num_hidden_layers=1)
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps({"problem": f"{i} + 2?"}) + "\n" for i in range(20)))
    (tmp_path / "plugin.py").write_text(PLUGIN)
    outcome = hybrid_grpo(
        shlex.split(
            """megatron rlhf --rlhf_type grpo --model model --dataset sums.jsonl --external_plugins plugin.py
            --reward_funcs letters --use_vllm false --max_completion_length 16 --num_generations 2 --micro_batch_size 2
            --global_batch_size 4 --steps_per_generation 2 --train_iters 2 --lr 1e-3 --min_lr 2e-4 --finetune
            --attention_backend flash --recompute_granularity full --logging_steps 1 --log_completions
            --report_to none"""
        )
    )
    assert outcome.status == 0, outcome.output
    assert outcome.output.count("--micro_batch_size, --attention_backend have no effect") == 1
    run = tmp_path / "megatron_output/model"
    rates = [line["learning_rate"] for line in read_lines(run / "logging.jsonl")]
    assert rates == pytest.approx([1e-3, 6e-4])
    sampled = [(line["step"], line["policy_version"]) for line in read_lines(run / "completions.jsonl")]
    assert sampled == [(1, 0)] * 4 + [(2, 0)] * 4
    assert (run / "checkpoint-2/model.safetensors").exists()
