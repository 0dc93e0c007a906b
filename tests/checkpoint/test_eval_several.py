"""`eval` of several checkpoints gives each the results of a command of its own."""

import json

import pytest

from tests.support.command import hybrid_grpo, train
from tests.support.tiny import write_tiny_model

LARGE_STEPS = {"max_steps": 2, "adam_epsilon": 1e-8, "learning_rate": 0.05}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def lora(model, tmp_path_factory):
    return train(model, tmp_path_factory.mktemp("lora"), tuner_type="lora", **LARGE_STEPS)


def evaluate(run, *words):
    """Returns the JSON lines, and how many samplers started."""
    data = ["--val_dataset", run.with_name("prompts.jsonl"), "--num_generations_eval", 2, "--max_completion_length", 4]
    outcome = hybrid_grpo(["eval", "--config", run / "args.json", *data, *words])
    assert outcome.status == 0, outcome.output
    lines = outcome.output.splitlines()
    results = [json.loads(line) for line in lines if line.startswith("{")]
    untimed = [{name: value for name, value in line.items() if "time" not in name} for line in results]
    return untimed, sum(line.startswith("sampler ") for line in lines)


@pytest.mark.parametrize("use_vllm", [False, True], ids=["transformers", "vllm"])
def test_adapters_their_base_and_a_full_checkpoint_share_one_sampler(model, lora, tmp_path, use_vllm):
    full = train(model, tmp_path, **LARGE_STEPS) / "checkpoint-2"
    models, flags = [lora / "checkpoint-1", model, full, lora / "checkpoint-2"], ["--use_vllm", use_vllm]
    alone = [evaluate(lora, "--model", each, *flags)[0] for each in models]
    assert len({json.dumps(lines[:-1]) for lines in alone}) == len(models)
    expected = [{"model": str(each)} | line for each, lines in zip(models, alone, strict=True) for line in lines]
    assert evaluate(lora, "--model", *models, *flags) == (expected, 1)


def test_an_adapter_of_another_rank_gets_a_new_sampler(model, lora, tmp_path):
    other = train(model, tmp_path, tuner_type="lora", lora_rank=2, max_steps=1) / "checkpoint-1"
    adapters = [lora / "checkpoint-1", lora / "checkpoint-2", other]
    lines, starts = evaluate(lora, "--adapters", *adapters)
    assert ([line["model"] for line in lines if "datasets" in line], starts) == (list(map(str, adapters)), 2)


def test_a_checkpoint_replaces_the_adapter_that_its_run_started_from(lora, tmp_path):
    args = json.loads((lora / "args.json").read_text()) | {"adapters": str(lora / "checkpoint-1")}
    (tmp_path / "args.json").write_text(json.dumps(args))
    words = ["--model", lora / "checkpoint-2"]
    assert evaluate(lora, "--config", tmp_path / "args.json", *words) == evaluate(lora, *words)
