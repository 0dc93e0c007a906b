"""A user's mistake: status 2, and one message with the fix. A rank's failure: all ranks end, and its error is shown."""

import json
import shutil

import psutil
import pytest

from tests.support.command import hybrid_grpo, train, train_words
from tests.support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def assert_refused(outcome, *phrases):
    assert outcome.status == 2, outcome.output
    assert outcome.output.startswith("hybrid-grpo: error: "), outcome.output
    assert outcome.output.count("error: ") == 1
    assert "Traceback" not in outcome.output
    assert all(phrase in outcome.output for phrase in phrases), outcome.output


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ({"num_generation": 4}, ["Did you mean --num_generations?"]),
        ({"dataset": "./absent.jsonl"}, ["--dataset", "absent.jsonl"]),
        ({"external_plugins": "absent.py"}, ["--external_plugins", "absent.py"]),
        ({"system": "absent.txt"}, ["--system", "absent.txt"]),
        ({"model": "./absent"}, ["--model: ./absent is not a folder"]),
        ({"reward_funcs": "acuracy"}, ["Did you mean accuracy?"]),
        ({"reward_funcs": "accuracy"}, ["prompts.jsonl, line 1", "solution or answer"]),
        ({"tensor_model_parallel_size": 3}, ["Use one of: 1, 2, 4, 8."]),
        ({"pipeline_model_parallel_size": 3}, ["Set NPROC_PER_NODE=3"]),
        ({"max_length": 2}, ["--max_length"]),
        ({"output_dir": "/dev/null/run", "dry_run": True}, ["--output_dir /dev/null/run can't be written to"]),
        ({"output_dir": "/proc/run"}, ["--output_dir /proc/run can't be written to"]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_mistake_is_refused_once_and_leaves_nothing_behind(model, tmp_path, flags, phrases):
    assert_refused(hybrid_grpo(train_words(model, tmp_path, **flags), NPROC_PER_NODE="2"), *phrases)
    assert not (tmp_path / "run").exists()


def test_an_unsupported_architecture_is_refused_with_those_that_are_supported(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "model")
    (other / "config.json").write_text(json.dumps({"model_type": "gpt_oss"}))
    assert_refused(hybrid_grpo(train_words(other, tmp_path)), "'gpt_oss'", "llama", "qwen3_5")


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        ({"NPROC_PER_NODE": "two"}, "NPROC_PER_NODE=two"),
        ({"NPROC_PER_NODE": "0"}, "at least 1"),
        ({"NNODES": "2", "NODE_RANK": "0"}, "MASTER_ADDR and MASTER_PORT"),
        ({"SLURM_STEP_NUM_TASKS": "4", "NPROC_PER_NODE": "2"}, "one task per node"),
    ],
)
def test_a_wrong_launch_is_refused(model, tmp_path, variables, phrase):
    assert_refused(hybrid_grpo(train_words(model, tmp_path), **variables), phrase)


def test_commands_and_help():
    assert_refused(hybrid_grpo(["trian"]), "Did you mean train?")
    assert_refused(hybrid_grpo([]), "usage:")
    for words, phrase in [(["--help"], "also called rlhf"), (["rlhf", "--help"], "--num_generations N")]:
        outcome = hybrid_grpo(words)
        assert outcome.status == 0
        assert phrase in outcome.output


def test_an_earlier_run_is_never_overwritten(model, tmp_path):
    run = train(model, tmp_path, max_steps=1)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert_refused(hybrid_grpo(train_words(model, tmp_path)), "holds an earlier run")
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("reward", "status", "phrases"),
    [
        ("raises_on_rank_one", 2, ["prompts.jsonl, line", "rewards.py", "ArithmeticError: the checker broke"]),
        ("dies_on_rank_one", 1, ["Rank 1 was killed by SIGKILL"]),
    ],
)
def test_a_failure_on_one_rank_ends_those_that_would_wait_for_ever(model, tmp_path, reward, status, phrases):
    (pids := tmp_path / "pids").mkdir()
    outcome = hybrid_grpo(train_words(model, tmp_path, reward_funcs=reward), NPROC_PER_NODE="3", PID_FOLDER=str(pids))
    assert outcome.status == status
    assert all(phrase in outcome.output for phrase in phrases), outcome.output
    assert outcome.output.count("Traceback") <= 1
    assert [psutil.pid_exists(int(path.name)) for path in pids.iterdir()] == [False] * 3
    assert {path.name for path in (tmp_path / "run").iterdir()} - {"logs"} == {".lock"}  # free for the next try
