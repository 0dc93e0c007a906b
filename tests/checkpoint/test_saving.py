"""A checkpoint appears whole or not at all, whatever happens while it is written."""

import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from hybrid_grpo.checkpoint.folder import Manifest, checkpoints_in, prune
from hybrid_grpo.checkpoint.write import TensorFiles, copy_metadata
from hybrid_grpo.config.settings import CheckpointSettings
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import sharded_layout, trainer_shard_specs
from tests.support.allocations import Allocations
from tests.support.command import hybrid_grpo, read_lines, run_here, train, train_words
from tests.support.ranks import in_fresh_process, run_ranks
from tests.support.replay import assert_replays, load
from tests.support.sharding import shard_by_hand
from tests.support.tiny import write_tiny_model

SMALL = {"max_completion_length": 3, "global_batch_size": 4}
# Kills its rank as it is about to touch the run's folder for the Nth time, or so many seconds after the first.
KILLER = """
import os, signal, sys, threading
from tests.support.rewards import checksum

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def count(event, args, touches=[]):
    if event.startswith(("open", "os.", "shutil.")) and os.environ["WATCHED"] in str(args):
        touches.append(event)
        if len(touches) == 1:
            threading.Timer(float(os.environ["KILL_AFTER"]), die).start()
        if len(touches) == int(os.environ["KILL_AT"]):
            die()

if "RANK" in os.environ and "WATCHED" in os.environ:
    sys.addaudithook(count)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def write_small_files(world, model, folder, file_bytes):
    spec = ModelSource.open(str(model)).spec
    shard_specs = trainer_shard_specs(spec, world.size, 2, 2)
    tensors = shard_by_hand(dict(load(model).named_parameters()), spec, shard_specs[world.rank])
    weights = Weights(sharded_layout(spec, shard_specs), world.rank, tensors)
    with Allocations() as live:
        checksums = TensorFiles.of_model(folder, weights, file_bytes).write(world, bucket_bytes=10_000)
    copy = TensorFiles.of_model(folder, weights, file_bytes).copy_to_writers(world, bucket_bytes=10_000)
    assert sum(tensor.nbytes for tensor in copy.weights.tensors.values()) == copy.own_bytes(world)
    with patch.object(dist, "all_to_all_single", None):  # a background thread must not use the training's group
        assert copy.write(world, bucket_bytes=10_000) == checksums
    return live.peak


@pytest.mark.parametrize("file_bytes", [100_000, 2**30], ids=["many-files", "one-file"])
def test_ranks_write_what_transformers_loads_and_hold_one_tensor_at_a_time(tmp_path, file_bytes):
    model = write_tiny_model(tmp_path / "model", tie_word_embeddings=True, num_key_value_heads=1)
    (saved := tmp_path / "saved").mkdir()
    peaks = run_ranks(4, write_small_files, model, saved, file_bytes)
    copy_metadata(model, saved)
    assert (len(list(saved.glob("*.safetensors"))) > 4) == (file_bytes == 100_000)
    torch.testing.assert_close(load(saved).state_dict(), load(model).state_dict(), atol=0, rtol=0)
    largest = max(tensor.nbytes for tensor in load(model).parameters())
    assert largest <= max(peaks) < largest + 20_000


def test_a_run_killed_at_twenty_moments_ends_as_if_it_never_was(model, tmp_path):
    (killer := tmp_path / "killer.py").write_text(KILLER)
    flags = SMALL | {"external_plugins": killer, "max_steps": 30, "save_total_limit": 2, "num_iterations": 2}
    words, run = train_words(model, tmp_path, resume_from_checkpoint="auto", **flags), tmp_path / "run"
    moments, drafts = random.Random(0), set()
    for kill in range(20):
        newest = max(checkpoints_in(run), default=None)
        at, after = (moments.randrange(20, 300), 600) if kill % 4 else (300, moments.uniform(0, 0.6))
        outcome = hybrid_grpo(words, WATCHED=str(run), KILL_AT=str(at), KILL_AFTER=str(after))
        assert "killed by SIGKILL" in outcome.output, outcome.output
        assert (f"after step {newest}," if newest else "starts afresh") in outcome.output
        drafts |= {draft.stat().st_mtime_ns for draft in run.glob(".checkpoint-*")}
        for checkpoint in checkpoints_in(run).values():
            Manifest.read(checkpoint).check(checkpoint)
    print(f"{len(drafts)} kills fell within a save or a prune")
    assert len(drafts) >= 5
    assert max(checkpoints_in(run)) >= 3
    assert hybrid_grpo(words).status == 0

    whole = train(model, tmp_path, **flags | {"output_dir": tmp_path / "whole"}).with_name("whole")
    assert read_lines(run / "completions.jsonl") == read_lines(whole / "completions.jsonl")
    assert [line["step"] for line in read_lines(run / "logging.jsonl")] == list(range(1, 31))
    assert sorted(path.name for path in run.glob("*checkpoint*")) == ["checkpoint-29", "checkpoint-30"]
    weights = [load_file(folder / "checkpoint-30/model.safetensors") for folder in (run, whole)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def train_on_a_small_disk(words, disk, size):
    """The disk exists for this process and its children alone. Returns None where it can't be made."""
    try:
        os.unshare(os.CLONE_NEWNS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk], check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    outcome = run_here(words, {"NPROC_PER_NODE": "2"})
    left = sorted(path.name for path in disk.glob("*checkpoint*"))
    subprocess.run(["cp", "-a", disk, disk.with_name("moved")], check=True)
    return outcome, left


def test_a_full_disk_is_named_and_leaves_the_earlier_checkpoint_to_resume(model, tmp_path):
    (disk := tmp_path / "run").mkdir()
    size = int(4.5 * (model / "model.safetensors").stat().st_size)  # a checkpoint is the weights and two moments
    result = in_fresh_process(train_on_a_small_disk, train_words(model, tmp_path, **SMALL), disk, size)
    if result is None:
        pytest.skip("this user may not mount a file system")
    outcome, left = result
    assert (outcome.status, left) == (2, ["checkpoint-1"]), outcome.output
    assert "checkpoint-2 was not saved" in outcome.output
    assert outcome.output.count("No space left on device") == 1
    assert "MiB are needed" in outcome.output  # found before the first byte was written
    assert "Traceback" not in outcome.output
    train(model, tmp_path, output_dir=tmp_path / "moved", resume_from_checkpoint="auto", **SMALL)
    assert_replays(tmp_path / "moved")


def shelf(folder, rewards):
    for step, reward in enumerate(rewards, start=1):
        (state := folder / f"checkpoint-{step}/training_state").mkdir(parents=True)
        (state / "run.json").touch()
        replace(Manifest.of(state.parent, step, {}), eval_reward=reward).write(state.parent)


@pytest.mark.parametrize(
    ("rewards", "limit", "kept"),
    [
        ([None] * 11, 2, [11, 10]),
        ([0.1, 0.9, None, 0.3, 0.2], 3, [5, 4, 2]),
        ([0.9, 0.1, 0.2], 1, [3, 1]),
        ([0.5, 0.5, 0.5], 1, [3]),
        ([0.1, 0.2], None, [2, 1]),
    ],
)
def test_pruning_spares_the_newest_and_the_best(tmp_path, rewards, limit, kept):
    shelf(tmp_path, rewards)
    prune(tmp_path, CheckpointSettings(save_total_limit=limit))
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(f"checkpoint-{step}" for step in kept)


def test_pruning_leaves_folders_that_are_not_ours(tmp_path):
    shelf(tmp_path, [None] * 3)
    (tmp_path / "checkpoint-1/hybrid_grpo.json").unlink()
    prune(tmp_path, CheckpointSettings(save_total_limit=1))
    assert list(checkpoints_in(tmp_path)) == [3, 1]


def test_a_changed_reward_in_a_manifest_does_not_cost_the_best_checkpoint(tmp_path):
    shelf(tmp_path, [0.125, 0.5, 0.25])
    manifest = tmp_path / "checkpoint-1/hybrid_grpo.json"
    manifest.write_text(changed := manifest.read_text().replace("0.125", "0.925"))
    prune(tmp_path, CheckpointSettings(save_total_limit=1, save_state_limit=1))
    assert list(checkpoints_in(tmp_path)) == [3, 2, 1]
    assert manifest.read_text() == changed  # and not written again, with a checksum that would match


def test_pruning_leaves_a_checkpoint_that_is_in_use_or_was_moved_away(tmp_path):
    shelf(run := tmp_path / "run", [None] * 4)
    (run / "checkpoint-1").symlink_to((run / "checkpoint-1").rename(tmp_path / "archived"))
    prune(run, CheckpointSettings(save_total_limit=1, save_state_limit=1), in_use=[run / "checkpoint-2"])
    assert sorted(path.name for path in run.iterdir()) == ["checkpoint-1", "checkpoint-2", "checkpoint-4"]
    assert (tmp_path / "archived/training_state/run.json").exists()


def test_saving_goes_on_when_the_source_is_gone_and_an_old_checkpoint_will_not_go(model, tmp_path):
    source, run = shutil.copytree(model, tmp_path / "source"), tmp_path / "run"
    (plugin := tmp_path / "plugin.py").write_text(
        "import os, shutil\n"
        "def checksum(completions):\n"
        f"    shutil.rmtree('{source}', ignore_errors=True)\n"
        f"    if os.path.exists('{run}/checkpoint-1'): open('{run}/.checkpoint-1.partial', 'w')\n"
        "    return [float(len(text)) for text in completions]"
    )
    outcome = hybrid_grpo(train_words(source, tmp_path, external_plugins=plugin, save_total_limit=1, **SMALL))
    assert (outcome.status, "can't be pruned" in outcome.output) == (0, True), outcome.output
    assert list(checkpoints_in(run)) == [3, 1]
    for name in ("config.json", "tokenizer.json"):
        assert (run / "checkpoint-3" / name).read_bytes() == (model / name).read_bytes()


def test_a_stop_can_be_resumed_even_if_no_other_save_keeps_the_state(model, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(
        "calls = []\ndef checksum(completions):\n"
        "    calls.append(1)\n"
        f"    if len(calls) == 2: open('{tmp_path}/stop', 'w')\n"
        "    return [float(len(text)) for text in completions]"
    )
    flags = SMALL | {"external_plugins": plugin, "save_state_limit": 0, "resume_from_checkpoint": "auto"}
    assert hybrid_grpo(train_words(model, tmp_path, **flags), HYBRID_GRPO_STOP_FILE=str(tmp_path / "stop")).status == 75
    run = train(model, tmp_path, **flags)
    assert [line["step"] for line in read_lines(run / "resumes.jsonl")] == [1]
    assert not any(run.glob("*/training_state"))


def test_a_crash_in_an_evaluation_loses_no_step_and_the_resume_evaluates_once(model, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(
        "import os\ncalls = []\n"
        "def checksum(completions):\n"
        "    calls.append(1)\n"
        "    if str(len(calls)) == os.environ.get('DIE_AT'): os._exit(9)\n"
        "    return [float(len(text)) for text in completions]"
    )
    flags = SMALL | {"external_plugins": plugin, "split_dataset_ratio": 0.2, "resume_from_checkpoint": "auto"}
    words, run = train_words(model, tmp_path, max_steps=2, **flags), tmp_path / "run"
    assert hybrid_grpo(words, DIE_AT="4").status == 1  # the last step's evaluation
    assert list(checkpoints_in(run)) == [2, 1]
    with (run / "logging.jsonl").open("a") as log:  # as if the crash had come a little later
        log.write('{"step": 2, "eval_reward": -1}\n')
    assert hybrid_grpo(words).status == 0
    lines = read_lines(run / "logging.jsonl")
    assert [(line["step"], "loss" in line) for line in lines] == [(1, True), (1, False), (2, True), (2, False)]
    assert Manifest.read(run / "checkpoint-2").eval_reward == lines[-1]["eval_reward"] >= 0


def test_the_clock_saves_and_older_checkpoints_keep_their_weights_alone(model, tmp_path):
    run = train(model, tmp_path, ranks=2, save_steps=100, save_minutes=1e-6, save_state_limit=1, **SMALL)
    assert [(path / "training_state").exists() for path in checkpoints_in(run).values()] == [True, False, False]
    assert json.loads((run / "checkpoint-1/hybrid_grpo.json").read_text())["contents"] == ["weights"]
    assert_replays(run)


def test_a_second_job_is_kept_out_of_a_running_jobs_folder(model, tmp_path):
    (tmp_path / "run").mkdir()
    hold = "import fcntl, sys; fcntl.lockf(file := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / "run/.lock"], **pipes) as other:
        other.stdout.readline()
        outcome = hybrid_grpo(train_words(model, tmp_path, resume_from_checkpoint="auto"))
    assert (outcome.status, "is in use by a running job" in outcome.output) == (2, True)
