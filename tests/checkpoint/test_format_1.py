"""Every release resumes the runs in format_1/. Never write them again: a new format gets a folder of its own.

Each was stopped after step 3, in the middle of a batch with two iterations, and had two data-parallel ranks.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.command import hybrid_grpo, read_lines
from tests.support.replay import assert_replays


def resume(name, *flags):
    words = ["train", "--config", f"{name}/args.json", "--resume_from_checkpoint", "auto", *flags]
    outcome = hybrid_grpo(words)
    assert outcome.status == 0, outcome.output
    assert [line["step"] for line in read_lines(Path(name) / "resumes.jsonl")] == [3]
    return Path(name)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))


@pytest.mark.parametrize("name", ["full", "lora"])
def test_the_run_carries_on_as_plain_transformers_would(name):
    assert_replays(resume(name, "--max_steps", 5))


def test_the_half_used_batch_is_finished_under_other_sizes():
    run = resume("full", "--max_steps", 5, "--max_completion_length", 1, "--num_iterations", 1, "--beta", 0)
    assert [line["step"] for line in read_lines(run / "logging.jsonl")] == [1, 2, 3, 4, 5]
    lengths = {line["step"]: len(line["completion_ids"]) for line in read_lines(run / "completions.jsonl")}
    assert (list(lengths), lengths[5]) == ([1, 3, 5], 1)


def test_a_bfloat16_run_carries_on_from_its_masters():
    run = resume("bfloat16", "--max_steps", 4, "--learning_rate", 0, "--save_total_limit", 2, "--save_state_limit", 2)
    before, after = (load_file(run / f"checkpoint-{step}/training_state/master/model.safetensors") for step in (3, 4))
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert any(not torch.equal(master, master.bfloat16().float()) for master in after.values())
