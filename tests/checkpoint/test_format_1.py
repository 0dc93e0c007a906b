"""Every release resumes the runs in format_1/. Never write them again: a new format gets a folder of its own.

`full`, `lora` and `bfloat16` were stopped after step 3, in the middle of a batch with two iterations, and had two
data-parallel ranks. `async` ended after step 2, with the next batch sampled. batch.json has every field of a sample.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hybrid_grpo.checkpoint.format import decode_batch, encode_batch
from tests.support.command import hybrid_grpo, read_lines
from tests.support.replay import assert_replays


def resume(name, *flags, step=3):
    words = ["train", "--config", f"{name}/args.json", "--resume_from_checkpoint", "auto", *flags]
    outcome = hybrid_grpo(words)
    assert outcome.status == 0, outcome.output
    assert [line["step"] for line in read_lines(Path(name) / "resumes.jsonl")] == [step]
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


def test_an_async_run_trains_on_the_batch_that_it_had_sampled_ahead():
    run = resume("async", "--max_steps", 3, "--save_state_limit", 2, step=2)
    assert {row["policy_version"] for row in read_lines(run / "completions.jsonl") if row["step"] == 3} == {1}
    before, after = (json.loads((run / f"checkpoint-{step}/training_state/run.json").read_text()) for step in (2, 3))
    assert keys_in(after) >= keys_in(before)


def keys_in(record):
    progress = record["progress"]
    parts = (
        record,
        progress,
        *progress.values(),
        progress["batches"]["ahead"],
        progress["reporter"]["symptoms"]["entropy"],
    )
    return {(index, key) for index, part in enumerate(parts) for key in part}


def test_every_field_of_a_saved_batch_is_read_and_written_as_it_was():
    saved = json.loads(Path("batch.json").read_text())
    batch = decode_batch(saved)
    assert json.loads(json.dumps(encode_batch(batch))) == saved
    episode = batch.samples[0].completion
    assert (episode.routes, episode.trajectory.spans) == (bytes([0, 1, 255, 3]), ((0, 1), (2, 3)))
    assert (batch.samples[0].loss_mask, batch.samples[1].loss_mask) == ((True, False, True), (False,))
