"""--partial_rollouts, with real engines."""

import json
import shutil

import pytest

from tests.support.command import layout, read_lines, train
from tests.support.replay import assert_replays
from tests.support.tiny import write_tiny_model

# A random model seldom ends its turn. These words give its completions lengths from 1 token to the limit.
PARTIAL = {"partial_rollouts": True, "stop_words": list("abcdefghijklmnopqr"), "max_completion_length": 40}
PARTIAL |= {"max_steps": 4, "epsilon": 0.02, "resume_from_checkpoint": "auto"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def completions(run):
    return read_lines(run / "completions.jsonl")


def assert_carries_and_replays(run):
    rows = completions(run)
    assert any("policy_versions" in row for row in rows), "no completion was paused, so the run shows nothing"
    assert sorted({row["group"] for row in rows}) == list(range(len(rows) // 4))  # no prompt is dropped
    assert all(row["finish_reason"] == "stop" or len(row["completion_ids"]) == 40 for row in rows)
    assert_replays(run)


def go_back_to(run, step):
    for later in range(step + 1, PARTIAL["max_steps"] + 1):
        shutil.rmtree(run / f"checkpoint-{later}")
    state = json.loads((run / f"checkpoint-{step}/training_state/run.json").read_text())["progress"]["batches"]
    assert any(
        each["ids"] and not each["finish_reason"] for group in state["open_groups"] for each in group["completions"]
    )


def test_a_resumed_run_goes_on_as_the_unbroken_run_did_and_can_change_its_layout(model, tmp_path):
    run = train(model, tmp_path, **layout(2, **PARTIAL))
    unbroken = completions(run)
    go_back_to(run, 2)
    train(model, tmp_path, **layout(2, **PARTIAL))
    for one, other in zip(unbroken, completions(run), strict=True):
        assert (one["completion_ids"], one.get("policy_versions")) == (
            other["completion_ids"],
            other.get("policy_versions"),
        )
    go_back_to(run, 1)
    assert_carries_and_replays(train(model, tmp_path, **layout(2, tp=2, vllm_tp=2, **PARTIAL)))
    log = read_lines(run / "logging.jsonl")
    assert log[0]["rollout/recomputed_tokens"] == 0 < log[1]["rollout/recomputed_tokens"]


def test_lora_with_a_queue_in_vllm_keeps_to_a_staleness_of_one(model, tmp_path):
    flags = PARTIAL | {"tuner_type": "lora", "max_staleness": 1, "vllm_max_num_seqs": 8}
    assert_carries_and_replays(train(model, tmp_path, **layout(1, vllm_tp=1, **flags)))


def test_a_run_through_a_server_replays(servers, model, tmp_path):
    assert_carries_and_replays(train(model, tmp_path, **layout(2, **PARTIAL) | servers(1).flags))
