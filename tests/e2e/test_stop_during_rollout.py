"""A stop during sampling or scoring saves the last finished step, and the resumed run equals an unbroken one."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.command import hybrid_grpo, layout, read_lines, train, train_words
from tests.support.tiny import write_tiny_model

# With STALL set to a phase, only the last rank gets a signal, and that phase of step 2 would take many minutes.
PLUGIN = """
import os, signal, time
from hybrid_grpo.distributed import progress

def is_stalled():
    return os.environ.get("STALL") in [progress.place().removeprefix('the phase ')]

def signal_last_rank():
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        os.kill(os.getpid(), signal.SIGTERM)

def slow_engine_step(advance=progress.advance):
    advance()
    if is_stalled() and "reward" not in progress.place():
        signal_last_rank()
        time.sleep(0.5)

progress.advance = slow_engine_step

def checksum(completion_ids):
    assert "sample" not in os.environ.get("STALL", "") or "step 1" in progress.place(), "sampling went on to its end"
    if is_stalled():
        signal_last_rank()
        try:
            time.sleep(3600)
        except Exception:
            time.sleep(3600)
    return [sum(ids) % 11 / 11 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def flags_in(folder):
    (plugin := folder / "plugin.py").write_text(PLUGIN)
    flags = {"max_completion_length": 40, "save_steps": 9, "resume_from_checkpoint": "auto", "reward_retries": 0}
    return flags | {"external_plugins": plugin}


def stop_in_step_two(model, folder, phase, ranks=1, **flags):
    words = train_words(model, folder, **flags_in(folder), **flags)
    outcome = hybrid_grpo(words, NPROC_PER_NODE=str(ranks), STALL=f'"{phase}" of step 2')
    assert outcome.status == 75, outcome.output
    assert outcome.output.count("Stop requested") == 1 and "Traceback" not in outcome.output, outcome.output
    return [path.parent.name for path in folder.glob("run/*/training_state")]


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return train(model, folder, **flags_in(folder))


@pytest.mark.parametrize(
    ("phase", "flags"),
    [
        ("sample", layout(2, pp=2, vllm_tp=2, sleep_level=2, offload_model=True)),
        ("sample", layout(2)),
        ("sample", "server"),
        ("reward", layout(2)),
    ],
    ids=["sample-vllm-tp2", "sample-dp2", "sample-server", "reward-dp2"],
)
def test_the_resumed_run_equals_an_unbroken_one(model, unbroken, servers, tmp_path, phase, flags):
    flags = servers().flags if flags == "server" else flags
    assert stop_in_step_two(model, tmp_path, phase, **flags) == ["checkpoint-1"]
    run = train(model, tmp_path, **flags_in(tmp_path))
    ours, theirs = (
        [(row["step"], row["group"], row["completion_ids"]) for row in read_lines(each / "completions.jsonl")]
        for each in (run, unbroken)
    )
    assert ours == theirs
    torch.testing.assert_close(*(load_file(each / "checkpoint-3/model.safetensors") for each in (run, unbroken)))


def test_a_prefetched_batch_whose_scoring_never_ends_is_abandoned_too(model, servers, tmp_path):
    flags = {"async_generate": True, **servers().flags}
    assert stop_in_step_two(model, tmp_path, "reward", **flags) == ["checkpoint-1"]
    run = train(model, tmp_path, **flags_in(tmp_path), **flags)
    assert sorted({row["group"] for row in read_lines(run / "completions.jsonl")}) == list(range(9))
