"""--async_generate, with real engines."""

import pytest

from tests.support.command import layout, read_lines, train
from tests.support.replay import assert_replays
from tests.support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def versions(run):
    return sorted({(row["step"], row["policy_version"]) for row in read_lines(run / "completions.jsonl")})


def test_a_colocated_run_is_one_update_stale_through_an_evaluation_and_a_resume(model, tmp_path):
    flags = {"async_generate": True, "epsilon": 0.02, "resume_from_checkpoint": "auto"}
    flags |= {"val_dataset": tmp_path / "prompts.jsonl", "eval_steps": 1, "num_generations_eval": 1}
    train(model, tmp_path, **layout(2, max_steps=2, **flags))
    run = train(model, tmp_path, **layout(1, max_steps=4, **flags))
    assert versions(run) == [(1, 0), (2, 0), (3, 1), (4, 2)]
    assert_replays(run)
    clipped = [line["clip_ratio/region_mean"] for line in read_lines(run / "logging.jsonl") if "loss" in line]
    assert clipped[0] == 0 and min(clipped[1:]) > 0
