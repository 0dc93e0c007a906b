"""Evaluation, during a run and as a command, against transformers' own decoding and counts made by hand."""

import json
import subprocess
import sys
from itertools import combinations
from math import comb
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hybrid_grpo.config.algorithm import EvaluationSettings
from hybrid_grpo.records import Completion, Group, Prompt, Score, ScoredGroup
from hybrid_grpo.reporting.metrics import RowResult, mean_over_rows, pass_at_k
from tests.support.command import REWARDS, hybrid_grpo, read_lines, train
from tests.support.stdout import json_lines
from tests.support.tiny import STOP_IDS, write_tiny_model

SIZES = {"easy.jsonl": 5, "hard.jsonl": 2}  # neither they nor their sum divide among the ranks


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("validation")
    for name, size in SIZES.items():
        (folder / name).write_text("".join(json.dumps({"prompt": f"{name} {i}" * (i + 1)}) + "\n" for i in range(size)))
    return [str(folder / name) for name in SIZES]


@pytest.fixture(scope="module")
def run(model, datasets, tmp_path_factory):
    flags = {"val_dataset": datasets, "eval_steps": 2, "eval_on_start": True, "eval_pass_threshold": 0.5}
    return train(model, tmp_path_factory.mktemp("run"), ranks=2, num_generations_eval=3, **flags)


def evaluate(*words, ranks=1):
    *rows, whole = json_lines(["eval", "--log_completions", *words], NPROC_PER_NODE=str(ranks))
    return rows, whole


def rows_at(run, step):
    return [row for row in read_lines(run / "eval_completions.jsonl") if row.pop("step") == step]


@pytest.mark.parametrize(("samples", "k"), [(1, 1), (5, 1), (5, 2), (5, 5), (8, 4)])
def test_pass_at_k_is_the_share_of_draws_with_a_pass_and_is_unbiased(samples, k):
    for passed in range(samples + 1):
        draws = combinations(range(samples), k)
        assert pass_at_k(samples, passed, k) == pytest.approx(fmean(min(draw) < passed for draw in draws))
    chances = [comb(samples, passed) * 0.3**passed * 0.7 ** (samples - passed) for passed in range(samples + 1)]
    expected = sum(chance * pass_at_k(samples, passed, k) for passed, chance in enumerate(chances))
    assert expected == pytest.approx(1 - 0.7**k)


def test_a_pass_is_judged_by_one_reward_and_a_missing_score_is_no_failure():
    def row(*values):
        group = Group(0, Prompt("d", 0, (), {}, "", (1,)), (Completion((1,), (0.0,), "stop", "", 0),) * len(values))
        scores = tuple(Score({"accuracy": value, "format": 1}, 1 + (value or 0)) for value in values)
        return RowResult.of(ScoredGroup(group, scores), EvaluationSettings(eval_pass_reward="accuracy"))

    metrics = mean_over_rows([row(1, 0), row(None, 1), row(None, None)])
    assert (metrics["rows"], metrics["pass@1"], metrics["pass@2"]) == (3, 0.75, 1)


def test_a_run_logs_each_evaluation_on_a_line_of_its_own(run, datasets):
    lines = read_lines(run / "logging.jsonl")
    assert [(line["step"], "eval_reward" in line) for line in lines] == [
        (0, True), (1, False), (2, False), (2, True), (3, False), (3, True)
    ]  # fmt: skip
    for line in (line for line in lines if "eval_reward" in line):
        assert all(name.startswith("eval_") for name in line.keys() - {"step"})
        rows = rows_at(run, line["step"])
        assert [(row["dataset"], row["row"]) for row in rows] == [
            (name, index) for name, size in zip(datasets, SIZES.values(), strict=True) for index in range(size)
        ]
        for prefix, names in [("eval_", datasets), *((f"eval_datasets/{name}/", [name]) for name in datasets)]:
            rewards = [[one["reward"] for one in row["completions"]] for row in rows if row["dataset"] in names]
            assert {len(row) for row in rewards} == {3}
            assert line[f"{prefix}rows"] == len(rewards)
            assert line[f"{prefix}reward"] == pytest.approx(fmean(map(fmean, rewards)))
            assert line[f"{prefix}pass@1"] == pytest.approx(fmean(value >= 0.5 for row in rewards for value in row))
            assert line[f"{prefix}pass@3"] == pytest.approx(fmean(max(row) >= 0.5 for row in rewards))
    assert rows_at(run, 0) != rows_at(run, 3)


def test_evaluating_does_not_change_the_training(model, run, tmp_path):
    plain = train(model, tmp_path, ranks=2)
    ours, theirs = (load_file(folder / "checkpoint-3/model.safetensors") for folder in (run, plain))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.parametrize(("step", "ranks", "at_once"), [(0, 1, 100), (3, 3, 1)])
def test_the_command_repeats_a_runs_evaluation_on_any_number_of_ranks(model, run, tmp_path, step, ranks, at_once):
    weights = run / f"checkpoint-{step}" if step else model
    flags = ["--model", weights, "--output_dir", tmp_path, "--per_device_eval_batch_size", at_once]
    rows, whole = evaluate("--config", run / "args.json", *flags, ranks=ranks)
    assert rows == rows_at(run, step)
    [line] = [line for line in read_lines(run / "logging.jsonl") if line["step"] == step and "eval_reward" in line]
    assert (whole["reward"], whole["pass@2"]) == (line["eval_reward"], line["eval_pass@2"])
    assert read_lines(tmp_path / f"eval-{weights.name}-1.jsonl") == [*rows, whole]


def test_eval_steps_alone_holds_out_rows_that_the_command_finds_again_for_an_adapter(model, tmp_path):
    run = train(model, tmp_path, eval_steps=5, eval_temperature=0, tuner_type="lora")
    [held] = rows_at(run, 3)
    assert len(held["completions"]) == 1
    assert {line["row"] for line in read_lines(run / "completions.jsonl")} == set(range(7)) - {held["row"]}
    assert evaluate("--config", run / "args.json", "--model", run / "checkpoint-3")[0] == [held]


@pytest.mark.parametrize(
    ("adapted", "ranks", "flags"),
    [
        (False, 1, []),
        (True, 2, []),
        (True, 2, ["--infer_backend", "vllm", "--vllm_tensor_parallel_size", 2]),
        pytest.param(False, 1, ["--torch_dtype", "float32"], marks=pytest.mark.gpu),
    ],
    ids=["model", "adapter", "adapter in vllm", "gpu"],
)
def test_greedy_evaluation_gives_what_transformers_generates(model, datasets, tmp_path, adapted, ranks, flags):
    reference, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    if adapted:
        peft = pytest.importorskip("peft")
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False)
        reference = peft.get_peft_model(reference, config)
        reference.save_pretrained(tmp_path)
    rows, _ = evaluate(
        *["--model", tmp_path if adapted else model, "--val_dataset", *datasets, "--temperature", 0, *flags],
        *["--max_completion_length", 8, "--external_plugins", REWARDS, "--reward_funcs", "checksum"],
        ranks=ranks,
    )
    assert len(rows) == sum(SIZES.values())
    for row in rows:
        inputs = tokenizer(row["prompt"], return_tensors="pt")
        output = reference.generate(**inputs, do_sample=False, max_new_tokens=8, eos_token_id=STOP_IDS)
        ids = output[0, inputs["input_ids"].shape[1] :].tolist()
        [completion] = row["completions"]
        assert completion["text"] == tokenizer.decode(ids, skip_special_tokens=True)
        assert row["reward"] == sum(ids) % 11 / 11


def test_the_command_needs_no_megatron():
    script = "import sys, hybrid_grpo.cli.eval, hybrid_grpo.evaluate; sys.exit('megatron' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--dataset {data}", "--val_dataset is required"),
        ("--val_dataset absent.jsonl", "--val_dataset absent.jsonl: no such file"),
        ("--val_dataset {data} --temperature 0 --num_generations_eval 4", "would repeat one greedy completion"),
        ("--val_dataset {data} --eval_temperature 0.001", "use 0 for greedy decoding"),
        ("--val_dataset {data} --eval_pass_reward formt", "Did you mean format?"),
        ("--val_dataset {data} --adapters .", "has no adapter_config.json"),
        ("--val_dataset {data} --reward_funcs accuracy", "easy.jsonl, line 1"),
        ("--val_dataset {data} --learning_rate 1", "Unknown flag --learning_rate"),
    ],
)
def test_a_mistake_is_refused(model, datasets, flags, phrase):
    outcome = hybrid_grpo(
        [
            "eval",
            "--model",
            model,
            "--reward_funcs",
            "format",
            "--max_completion_length",
            8,
            *flags.format(data=datasets[0]).split(),
        ]
    )
    assert (outcome.status, outcome.output.count("error: ")) == (2, 1), outcome.output
    assert phrase in outcome.output
