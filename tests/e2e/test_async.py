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


@pytest.mark.parametrize(
    ("server_tp", "flags"),
    [
        (1, layout(2, tp=2)),
        (1, layout(2, tp=2, tuner_type="lora", num_iterations=2, max_steps=5)),
        (2, layout(1, tuner_type="lora")),
    ],
    ids=["full-tp2-to-tp1", "reused-lora-tp2-to-tp1", "lora-tp1-to-tp2"],
)
def test_a_run_through_a_server_replays(servers, model, tmp_path, server_tp, flags):
    run = train(model, tmp_path, **flags | servers(server_tp).flags, async_generate=True)
    assert versions(run) == ([(1, 0), (3, 1), (5, 3)] if "num_iterations" in flags else [(1, 0), (2, 0), (3, 1)])
    assert_replays(run)


def test_a_run_resumes_through_a_server_as_if_it_had_never_stopped(servers, model, tmp_path):
    flags = layout(1) | servers(2).flags | {"async_generate": True, "resume_from_checkpoint": "auto"}
    whole = train(model, tmp_path / "whole", **flags, max_steps=4, save_steps=4)  # no save waits for the sampling
    train(model, tmp_path / "resumed", **flags, max_steps=2)
    resumed = train(model, tmp_path / "resumed", **flags, max_steps=4)
    assert versions(whole) == versions(resumed) == [(1, 0), (2, 0), (3, 1), (4, 2)]
    assert_replays(resumed)
    for one, other in zip(*(read_lines(run / "completions.jsonl") for run in (whole, resumed)), strict=True):
        assert one["completion_ids"] == other["completion_ids"]
        assert one["rollout_logprobs"] == pytest.approx(other["rollout_logprobs"], abs=1e-3)
