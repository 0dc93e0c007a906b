"""Checkpoints that are written while the training goes on."""

import json
import threading
import time

import pytest
from transformers import TrainerCallback

from hybrid_grpo import GRPOConfig, GRPOTrainer
from hybrid_grpo.checkpoint import background
from hybrid_grpo.checkpoint.folder import Manifest, checkpoints_in
from hybrid_grpo.config.settings import HealthSettings
from hybrid_grpo.distributed.world import World
from hybrid_grpo.resharding.safetensors_io import FileWriter
from tests.compat import test_scripts
from tests.support.command import hybrid_grpo, train, train_words
from tests.support.ranks import in_fresh_process
from tests.support.rewards import checksum
from tests.support.tiny import write_tiny_model

SMALL = {"max_completion_length": 3, "global_batch_size": 4}
PLUGIN = """
import errno, os, signal, threading, time
from pathlib import Path
from hybrid_grpo.checkpoint import background
from hybrid_grpo.resharding.safetensors_io import FileWriter

background.LEAST_BYTES = 0
append, calls, run = FileWriter.append, [], Path({run!r})
gate = run.with_name("gate")

def wait_at_gate():
    while not gate.exists():
        time.sleep(0.05)

def append_to_a_slow_disk(writer, *args):
    if threading.current_thread() is not threading.main_thread():
        {in_write}
    append(writer, *args)

FileWriter.append = append_to_a_slow_disk

def checksum(completion_ids):
    calls.append(1)
    {in_reward}
    return [sum(ids) % 11 / 11 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def plugin(folder, in_write, in_reward="pass"):
    """Returns the flags of a run that saves in the background, and runs these statements."""
    folder.mkdir(exist_ok=True)
    (path := folder / "plugin.py").write_text(PLUGIN.format(run=str(folder / "run"), **vars()))
    return {"external_plugins": path}


def test_a_checkpoint_that_is_written_two_updates_later_is_that_of_its_own_step(model, tmp_path):
    """Rank 1 writes no file, and so has no tensor to tell it the dtype."""
    flags = SMALL | {"ranks": 2, "torch_dtype": "bfloat16", "global_batch_size": 8, "max_steps": 6, "save_steps": 3}
    flags |= {"num_iterations": 2, "logging_steps": 2, "sync_bucket_mb": 0.05}  # so the loop's state is not empty
    late = "if len(calls) == 3 and os.environ['RANK'] == '1': gate.write_text(str(os.listdir(run)))"
    slow = train(model, tmp_path / "slow", **flags, **plugin(tmp_path / "slow", "wait_at_gate()", late))
    usual = train(model, tmp_path / "usual", **flags)
    seen = slow.with_name("gate").read_text()
    assert "'.checkpoint-3" in seen and "'checkpoint-3" not in seen
    for name in ("checkpoint-3", "checkpoint-6"):
        found, expected = Manifest.read(slow / name), Manifest.read(usual / name)
        found.check(slow / name)
        del found.checksums["training_state/run.json"], expected.checksums["training_state/run.json"]
        assert found.checksums == expected.checksums
    states = [json.loads((run / "checkpoint-3/training_state/run.json").read_text()) for run in (slow, usual)]
    (pending,), (expected_pending,) = (state["progress"]["batches"]["pending"] for state in states)
    assert pending["samples"] == expected_pending["samples"]
    assert len(states[0]["progress"]["reporter"]["unlogged"]) == 1


def test_a_failed_write_ends_the_run_with_its_error(model, tmp_path):
    flags = plugin(tmp_path, "raise OSError(errno.ENOSPC, 'No space left on device')")
    outcome = hybrid_grpo(train_words(model, tmp_path, **SMALL, **flags), NPROC_PER_NODE="2")
    assert (outcome.status, "Traceback" in outcome.output) == (2, False), outcome.output
    assert "checkpoint-1 was not saved" in outcome.output and outcome.output.count("No space left on device") == 1
    assert [path.name for path in (tmp_path / "run").glob("*checkpoint*")] == ["checkpoint-2"]  # saved on the error


def test_a_stop_waits_for_the_write(model, tmp_path):
    stop = "if len(calls) == 2: os.kill(os.getpid(), signal.SIGTERM); threading.Timer(1, gate.touch).start()"
    outcome = hybrid_grpo(train_words(model, tmp_path, **SMALL, **plugin(tmp_path, "wait_at_gate()", stop)))
    assert "Stopped on request" in outcome.output and "Traceback" not in outcome.output, outcome.output
    checkpoint = checkpoints_in(tmp_path / "run")[1]
    Manifest.read(checkpoint).check(checkpoint)
    assert not list((tmp_path / "run").glob(".checkpoint*"))


def test_evaluation_and_pruning_see_whole_checkpoints(model, tmp_path):
    flags = {"val_dataset": tmp_path / "prompts.jsonl", "eval_steps": 2, "max_steps": 5, "save_total_limit": 3}
    run = train(model, tmp_path, **SMALL, **flags, **plugin(tmp_path, "time.sleep(0.02)"))
    manifests = {step: Manifest.read(path) for step, path in checkpoints_in(run).items()}
    assert len(manifests) == 3 and manifests[4].eval_reward is not None
    assert Manifest.read(run / "best").eval_reward == max(each.eval_reward or 0 for each in manifests.values())


def train_in_a_script(model, run, has_callback):
    """Returns whether checkpoint-1 was whole when the second step's reward ran, which releases the slow disk."""
    background.LEAST_BYTES, append, gate, seen = 0, FileWriter.append, threading.Event(), []

    def append_to_a_slow_disk(writer, *args):
        if not gate.wait(1 if has_callback else 30):
            gate.set()
        append(writer, *args)

    def reward(completion_ids, trainer_state):
        if trainer_state.global_step:
            seen.append((run / "checkpoint-1").is_dir())
            gate.set()
        return checksum(completion_ids)

    class SavesACopy(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            trainer.save_model(run / f"copy-{state.global_step}")

    FileWriter.append = append_to_a_slow_disk
    config = GRPOConfig(run, **test_scripts.SMALL | {"save_steps": 1})
    trainer = GRPOTrainer(model, reward, config, test_scripts.CHATS, callbacks=[SavesACopy] * has_callback)
    trainer.train()
    return seen


@pytest.mark.parametrize("has_callback", [True, False])
def test_a_script_waits_for_the_write_only_if_a_callback_may_read_the_checkpoint(model, tmp_path, has_callback):
    assert in_fresh_process(train_in_a_script, model, tmp_path, has_callback) == [has_callback]
    if has_callback:
        copy, saved = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("copy-1", "checkpoint-1"))
        assert copy == saved


def test_an_error_on_one_rank_is_raised_while_the_others_still_wait_for_it(monkeypatch):
    def write(world):
        raise MemoryError

    monkeypatch.setattr(background.BackgroundWriter, "_own_world", None)
    monkeypatch.setattr(World, "gather", lambda self, done: [done, False])
    writer = background.BackgroundWriter(World.alone(), HealthSettings())
    writer.start(write)
    with pytest.raises(MemoryError):
        for _ in range(500):
            assert writer.is_busy()
            time.sleep(0.01)


def test_only_a_large_checkpoint_that_the_jobs_ram_has_room_for_is_copied(monkeypatch):
    writer, size = background.BackgroundWriter(World.alone(), HealthSettings()), background.LEAST_BYTES
    assert [writer.takes(own_bytes) for own_bytes in (size - 1, size, 2**50)] == [False, True, False]
    monkeypatch.setattr(background, "node_memory", lambda: 2 * size)  # as under SLURM's --mem
    assert not writer.takes(size)
