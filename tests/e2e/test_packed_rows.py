"""Prompts of very different lengths, with rows whole and split over ranks, train as plain transformers would."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.command import layout, read_lines, train
from tests.support.replay import assert_replays
from tests.support.tiny import write_tiny_model

ADAPTER = "adapter_model.safetensors"
PROMPT_LENGTHS = (1, 300, 9, 2, 120, 40, 1)
CP2, SP = {"context_parallel_size": 2}, {"sequence_parallel": True}
REUSED = {"num_iterations": 2, "epsilon": 0.02}
SEQUENCES = REUSED | {"importance_sampling_level": "sequence"}
CORRECTED = {"rollout_importance_sampling_mode": "sequence_truncate", "rollout_importance_sampling_threshold": 0.5}
LAYOUTS = {
    "cp2-vllm": layout(2, vllm_tp=1, **CP2),
    "cp2-tp2-sp": layout(4, tp=2, **CP2, **SP),
    "cp2-tp2-gspo": layout(4, tp=2, gradient_checkpointing=False, **CP2, **SEQUENCES),
    "cp3-lora-corrected": layout(3, context_parallel_size=3, tuner_type="lora", **SEQUENCES, **CORRECTED),
    "cp2-pp2-triton": layout(4, pp=2, loss_backend="triton", **CP2, **REUSED),
    "tp2-sp-pp2": layout(4, tp=2, pp=2, **SP),
    "dp2-some-groups-flat": layout(2, beta=0, reward_funcs="flat_for_even_rows"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=2, tie_word_embeddings=True)


@pytest.fixture
def usual(tmp_path):
    rows = [{"prompt": f"Row {row} " + ("and on " * length)[:length]} for row, length in enumerate(PROMPT_LENGTHS)]
    (dataset := tmp_path / "skewed.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"dataset": dataset, "micro_batch_tokens": 400, "global_batch_size": 16, "max_steps": 2}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] if name == "cp2-vllm" else []) for name in LAYOUTS]
)
def test_each_layout_replays_and_computes_each_prompt_once(model, tmp_path, usual, name):
    flags = usual | LAYOUTS[name]
    run = train(model, tmp_path, **flags)
    assert_replays(run)
    if flags.get("beta") == 0:
        return  # the flat groups are not computed
    completions = read_lines(run / "completions.jsonl")
    for line in read_lines(run / "logging.jsonl"):
        rows = [row for row in completions if line["step"] in row.get("steps", [row["step"]])]
        prompts = sum({row["group"]: len(row["prompt_ids"]) for row in rows}.values())
        least = prompts + sum(len(row["completion_ids"]) - 1 for row in rows)
        assert least <= line["train/tokens"] <= 1.05 * least


def test_ranks_that_share_experts_keep_in_step_with_one_demonstration_and_resume_as_one(tmp_path, usual):
    """One of the two replicas has no demonstration, and their prompts fill different numbers of rows."""
    model = write_tiny_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=1, num_experts=8)
    (sft_examples := tmp_path / "sft.jsonl").write_text(json.dumps({"prompt": "Say", "response": "this one"}) + "\n")
    flags = usual | {"chord_sft_dataset": sft_examples, "chord_sft_global_batch_size": 1, "chord_mu_valley": 0.5}
    flags |= {"chord_mu_warmup_steps": 0, "chord_mu_decay_steps": 2}
    train(model, tmp_path, **flags, **layout(4, expert_model_parallel_size=4, **CP2))
    assert_replays(train(model, tmp_path, **flags | layout(1, max_steps=3, resume_from_checkpoint="auto")))


def test_recomputation_drops_the_same_values_of_a_split_row(model, tmp_path, usual):
    flags = usual | layout(2, tuner_type="lora", lora_dropout=0.5, max_steps=1, **CP2)
    kept, recomputed = (
        load_file(train(model, tmp_path / str(on), gradient_checkpointing=on, **flags) / "checkpoint-1" / ADAPTER)
        for on in (False, True)
    )
    torch.testing.assert_close(recomputed, kept, atol=1e-7, rtol=0)
    assert all(tensor.any() for tensor in kept.values())
