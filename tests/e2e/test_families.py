"""Each model family trains as transformers would, and its checkpoints load as the published model does."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.spec import parameter_count
from tests.support.command import hybrid_grpo, layout, read_lines, train, train_words
from tests.support.replay import assert_replays, load
from tests.support.tiny import write_tiny_model

LORA = {"tuner_type": "lora", "lora_rank": 5, "lora_alpha": 7}
SP, EP = {"sequence_parallel": True}, {"expert_model_parallel_size": 2}
TIED = {"tie_word_embeddings": True}
# Each run takes two steps on its first layout, and resumes for a third on its second.
# name: (family, changes to config.json, flags of both runs, first layout, second layout)
RUNS = {
    "qwen3_5": ("qwen3_5", {}, {}, layout(2, tp=2, vllm_tp=2), layout(2, pp=2)),
    "qwen3_5-lora": ("qwen3_5", TIED, LORA, layout(2, tp=2, vllm_tp=2, **SP), layout(1)),
    "qwen3_5-text": ("qwen3_5_text", {"num_key_value_heads": 1}, {}, layout(2, tp=2, vllm_tp=1, **SP), layout(2)),
    "qwen3_5_moe": ("qwen3_5_moe", {}, {}, layout(2, tp=2, vllm_tp=2, **EP), layout(1, vllm_tp=1)),
    "qwen3_5_moe-lora": ("qwen3_5_moe", {}, LORA, layout(2, pp=2, vllm_tp=1, router_replay=True), layout(2, **EP)),
    "gemma3": ("gemma3", TIED, {}, layout(2, tp=2, vllm_tp=2, **SP), layout(2, context_parallel_size=2)),
    "gemma3-lora": ("gemma3", TIED, LORA, layout(1, vllm_tp=1), layout(2, pp=2)),
    "gemma3-text": ("gemma3_text", {}, {}, layout(2, pp=2, vllm_tp=1), layout(1)),
    "mistral": ("mistral", {}, {}, layout(2, tp=2, vllm_tp=2), layout(1)),
    "smollm3": ("smollm3", TIED, {}, layout(2, tp=2, vllm_tp=2), layout(1)),
    "phi3": ("phi3", {}, {}, layout(2, tp=2, vllm_tp=1), layout(1)),
    "phi3-lora": ("phi3", {}, LORA, layout(2, tp=2, vllm_tp=2), layout(1)),
    "glm4_moe": (
        "glm4_moe",
        {},
        {},
        layout(2, tp=2, vllm_tp=2, router_replay=True, **EP),
        layout(3, pp=3),
    ),
    "glm4_moe-lora": ("glm4_moe", {}, LORA, layout(2, vllm_tp=2, sleep_level=2), layout(2, **EP)),
}


def stored(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_has_the_models_format(folder, model):
    """The same names and shapes, and the same bits in every tensor that is not trained."""
    saved, published = stored(folder), stored(model)
    assert {name: tensor.shape for name, tensor in saved.items()} == {name: t.shape for name, t in published.items()}
    carried = [name for name in published if any(part in name for part in ("vis", "mtp.", "modal", "correction"))]
    assert [name for name in carried if not torch.equal(saved[name], published[name])] == []


@pytest.mark.parametrize("name", RUNS)
def test_a_run_replays_across_a_resume_on_another_layout(tmp_path, name):
    family, changes, flags, first, second = RUNS[name]
    model = write_tiny_model(tmp_path / "model", family, **changes)
    (model / "preprocessor_config.json").write_text("{}")
    flags = flags | {"resume_from_checkpoint": "auto", "micro_batch_tokens": 128}
    train(model, tmp_path, max_steps=2, **flags, **first)
    run = train(model, tmp_path, **flags, **second)
    assert_replays(run)
    result = run / "checkpoint-3"
    if "lora_rank" in flags:
        outcome = hybrid_grpo(["convert", result, tmp_path / "merged", "--merge_lora", "true"])
        assert outcome.status == 0, outcome.output
        adapted, result, ids = (
            PeftModel.from_pretrained(load(model), result),
            tmp_path / "merged",
            torch.arange(40)[None],
        )
        torch.testing.assert_close(load(result)(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    assert_has_the_models_format(result, model)
    assert (result / "preprocessor_config.json").exists()


@pytest.mark.parametrize("family", ["qwen3_5", "glm4_moe"])
def test_bfloat16_shares_all_but_vllms_float32_weights_and_computes_each_prompt_once(tmp_path, family):
    model = write_tiny_model(tmp_path / "model", family)
    flags = {
        "torch_dtype": "bfloat16",
        "micro_batch_tokens": 512,
        "max_steps": 2,
        "router_replay": family == "glm4_moe" or None,
    }
    run = train(model, tmp_path, use_vllm=True, **flags)
    spec, rows = ModelSource.open(str(model)).spec, read_lines(run / "completions.jsonl")
    own = [tensor for tensor in spec.tensors if tensor.name.endswith(("A_log", "mlp.gate.weight"))]
    for line in read_lines(run / "logging.jsonl"):
        assert line["sync/bytes"] == 2 * sum(torch.Size(tensor.shape).numel() for tensor in own)
        assert line["rollout/logprob_gap"] < 0.05
        if family == "qwen3_5":
            assert line["sync/bytes"] < 0.001 * 2 * parameter_count(spec)
            batch = [row for row in rows if row["step"] == line["step"]]
            prompts = sum({row["group"]: len(row["prompt_ids"]) for row in batch}.values())
            assert line["train/tokens"] == prompts + sum(len(row["completion_ids"]) - 1 for row in batch)


@pytest.mark.parametrize(
    ("family", "changes", "flags", "phrase"),
    [
        ("qwen3_5", {}, {"context_parallel_size": 2, "gpus": 2}, "not supported for a model with linear-attention"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, {}, "output_gate_type = 'sigmoid'"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, {}, "final_logit_softcapping = 30.0"),
        ("glm4_moe", {"n_group": 3}, {}, "n_group = 3"),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 4}, {}, "sliding-window attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, family, changes, flags, phrase):
    model = write_tiny_model(tmp_path / "model", family, **changes)
    outcome = hybrid_grpo(train_words(model, tmp_path, dry_run=True, **flags))
    assert (outcome.status, phrase in outcome.output) == (2, True), outcome.output


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_text", "gemma3_text", "phi3", "glm4_moe", "mistral", "smollm3"])
def test_megatrons_format_takes_a_model_there_and_back_or_is_refused(tmp_path, family):
    model = write_tiny_model(tmp_path / "model", family)
    outcome = hybrid_grpo(["convert", model, tmp_path / "megatron", "--to", "megatron"])
    if family not in ("mistral", "smollm3"):
        assert (outcome.status, "Megatron's format is not supported" in outcome.output) == (2, True), outcome.output
        assert not (tmp_path / "megatron").exists()
        return
    assert hybrid_grpo(["convert", tmp_path / "megatron", tmp_path / "back"]).status == 0
    torch.testing.assert_close(stored(tmp_path / "back"), stored(model), atol=0, rtol=0)


@pytest.mark.parametrize(("family", "status"), [("qwen3_5", 2), ("qwen3", 0)])
def test_a_row_with_an_image_is_refused_if_the_model_could_see_it(tmp_path, family, status):
    rows = [{"prompt": "Hi", "images": []}, {"prompt": "What is this?", "images": ["cat.png"]}]
    (dataset := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    outcome = hybrid_grpo(
        train_words(write_tiny_model(tmp_path / "m", family), tmp_path, dataset=dataset, dry_run=True)
    )
    assert (outcome.status, "line 2 has a value in the column images" in outcome.output) == (status, True), (
        outcome.output
    )
