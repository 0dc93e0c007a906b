"""Steps whose loss or gradient is not finite. A reward beyond float32's range causes them."""

import json

import pytest
import torch
from safetensors.torch import load_file

from hybrid_grpo.checkpoint.folder import Manifest, checkpoints_in
from tests.support.command import hybrid_grpo, train, train_words
from tests.support.tiny import write_tiny_model

PLUGIN = """
def checksum(completion_ids, trainer_state):
    scale = 1e40 if trainer_state.global_step + 1 in {steps} else 1
    return [scale * (sum(ids) % 11) for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def overflowing(folder, *steps):
    (plugin := folder / "plugin.py").write_text(PLUGIN.format(steps=steps))
    return {"external_plugins": plugin, "scale_rewards": "none", "max_completion_length": 3, "global_batch_size": 8}


def strict_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def tensors(checkpoint):
    return {str(path.relative_to(checkpoint)): load_file(path) for path in checkpoint.rglob("*.safetensors")}


def test_a_skipped_step_moves_nothing_and_a_resume_keeps_adams_count(model, tmp_path):
    flags = overflowing(tmp_path, 2) | {"resume_from_checkpoint": "auto", "weight_decay": 0.1}
    run = train(model, tmp_path, max_steps=2, **flags)
    assert len(tensors(run / "checkpoint-1")) == 3  # the weights and both moments
    torch.testing.assert_close(tensors(run / "checkpoint-2"), tensors(run / "checkpoint-1"), atol=0, rtol=0)

    train(model, tmp_path, max_steps=3, **flags)
    whole = train(model, tmp_path / "whole", max_steps=3, **flags)
    torch.testing.assert_close(tensors(run / "checkpoint-3"), tensors(whole / "checkpoint-3"), atol=0, rtol=0)
    assert list(checkpoints_in(whole)) == [3, 1]
    for folder in (run, whole):
        log = strict_lines(folder / "logging.jsonl")
        assert [(line["grad_norm"] is None, line.get("skipped_steps")) for line in log] == [
            (False, None),
            (True, 1),
            (False, None),
        ]
        assert [(line["step"], line["topic"]) for line in strict_lines(folder / "warnings.jsonl")] == [
            (2, "not_finite")
        ]
        assert all(line["policy_version"] == line["step"] - 1 for line in strict_lines(folder / "completions.jsonl"))


def test_a_few_in_a_row_stop_the_run_and_displace_no_good_checkpoint(model, tmp_path):
    flags = overflowing(tmp_path, 2, 5, 6, 7) | {"max_steps": 9, "save_total_limit": 1}
    outcome = hybrid_grpo(train_words(model, tmp_path, **flags), NPROC_PER_NODE="2")
    assert (outcome.status, outcome.output.count("error: ")) == (2, 1), outcome.output
    assert "not finite in 3 steps in a row, up to step 7" in outcome.output
    assert f"The last good checkpoint is {tmp_path / 'run/checkpoint-3'}." in outcome.output
    assert outcome.output.count("its update was skipped") == 4
    kept = checkpoints_in(tmp_path / "run")
    assert list(kept) == [4, 3]
    for checkpoint in kept.values():
        Manifest.read(checkpoint).check(checkpoint)
