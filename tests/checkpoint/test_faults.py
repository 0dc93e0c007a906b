"""Faults in the run's folder and in the ranks, each injected into a real run."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from hybrid_grpo.checkpoint.folder import Manifest, checkpoints_in
from hybrid_grpo.cli.main import main
from tests.support.command import hybrid_grpo, read_lines, run_here, train, train_words
from tests.support.ranks import in_fresh_process
from tests.support.tiny import write_tiny_model

SMALL = {"max_completion_length": 3, "global_batch_size": 4}
AUTO = {"resume_from_checkpoint": "auto"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def finished(model, tmp_path_factory):
    return train(model, tmp_path_factory.mktemp("finished"), max_steps=2, **SMALL)


def in_second_step(folder, statement):
    """Returns the flags of a run whose reward runs the statement in step 2."""
    (plugin := folder / "plugin.py").write_text(
        "import os, shutil, subprocess, sys\ncalls = []\n"
        "def checksum(completions):\n"
        "    calls.append(1)\n"
        f"    if len(calls) == 2: {statement}\n"
        "    return [float(len(text)) for text in completions]"
    )
    return SMALL | {"external_plugins": plugin}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("has_successor", [True, False])
def test_a_job_whose_folder_was_deleted_ends_and_leaves_its_successor_alone(model, finished, tmp_path, has_successor):
    run = tmp_path / "run"
    statement = f"shutil.rmtree('{run}')" + (f"; shutil.copytree('{finished}', '{run}')" if has_successor else "")
    outcome = hybrid_grpo(train_words(model, tmp_path, save_total_limit=1, **in_second_step(tmp_path, statement)))
    assert (outcome.status, "was deleted, moved or replaced" in outcome.output) == (2, True), outcome.output
    assert "Free some" not in outcome.output
    assert "Traceback" not in outcome.output
    assert contents(run) == (contents(finished) if has_successor else {})


def train_with_private_mounts(words):
    try:
        os.unshare(os.CLONE_NEWNS)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return run_here(words, {})


def test_a_folder_that_turns_read_only_is_not_taken_for_a_full_disk(model, tmp_path):
    run = str(tmp_path / "run")
    flags = in_second_step(tmp_path, f"subprocess.run({['mount', '--bind', '-o', 'ro', run, run]}, check=True)")
    if (outcome := in_fresh_process(train_with_private_mounts, train_words(model, tmp_path, **flags))) is None:
        pytest.skip("this user may not mount a file system")
    assert (outcome.status, "The folder is read-only." in outcome.output) == (2, True), outcome.output
    assert "Free some" not in outcome.output


def test_a_write_that_fails_in_the_middle_of_a_save_leaves_the_earlier_checkpoint(model, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"  # a quota, unseen before
    outcome = hybrid_grpo(train_words(model, tmp_path, **in_second_step(tmp_path, limit)))
    assert (outcome.status, "checkpoint-2 was not saved" in outcome.output) == (2, True), outcome.output
    assert "File too large. Free some disk space" in outcome.output
    assert [path.name for path in tmp_path.glob("run/*checkpoint*")] == ["checkpoint-1"]


def train_into_a_pipe(words):
    reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    os.dup2(reader.stdin.fileno(), 2)
    os.environ["READER"] = str(reader.pid)
    return main(words)


def test_a_stop_that_also_ends_the_reader_of_the_output_loses_no_step(model, tmp_path):
    """As when Ctrl-C ends `| tee` during an update. The step is printed before it is saved."""
    (plugin := tmp_path / "plugin.py").write_text(
        "import os, select, signal, sys\nfrom hybrid_grpo.parallel.policy import Policy\n"
        "def train_step(*args, update=Policy.train_step):\n"
        "    for process in (int(os.environ['READER']), os.getpid()): os.kill(process, signal.SIGTERM)\n"
        "    select.select([sys.stderr], [], [])  # until the pipe is broken\n"
        "    return update(*args)\n"
        "Policy.train_step = train_step\n"
        "def checksum(completions): return [float(len(text)) for text in completions]"
    )
    words = train_words(model, tmp_path, external_plugins=plugin, save_steps=9, **SMALL)
    assert (in_fresh_process(train_into_a_pipe, words), list(checkpoints_in(tmp_path / "run"))) == (75, [1])


def train_and_count_bytes_read(words):
    """Linux adds the counts of the ranks to those of this process, once they have ended."""
    outcome = run_here(words, {})
    return outcome, int(Path("/proc/self/io").read_text().split()[1])


def test_a_resume_does_not_read_the_logs_that_it_keeps(model, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    shutil.rmtree(run / "checkpoint-2")
    log, padding, lines = run / "completions.jsonl", 2**20, 1024
    kept = log.read_bytes()
    with log.open("wb") as file:  # a gigabyte, nearly all of it holes
        for _ in range(lines):
            file.write(b'{"step": 1, "completion": "')
            file.seek(padding, os.SEEK_CUR)
            file.write(b'"}\n')
        start = file.tell()
        file.write(kept)
    words = train_words(model, tmp_path, max_steps=2, dataset=finished.with_name("prompts.jsonl"), **SMALL | AUTO)
    outcome, read = in_fresh_process(train_and_count_bytes_read, words)
    assert outcome.status == 0, outcome.output
    assert read < padding * lines / 4
    with log.open("rb") as file:
        file.seek(start)
        assert file.read() == kept  # step 2 was removed, and written again


@pytest.mark.parametrize("who", ["os.environ['RANK'] == '1'", "True"], ids=["one-rank", "all-ranks"])
def test_a_rank_that_exits_early_with_status_0_fails_the_run(model, tmp_path, who):
    flags = in_second_step(tmp_path, f"{who} and os._exit(0)") | {"global_batch_size": 8}
    outcome = hybrid_grpo(train_words(model, tmp_path, **flags), NPROC_PER_NODE="2")
    assert (outcome.status, "exited with status 0. It had not finished." in outcome.output) == (1, True), outcome.output


def test_a_failing_reward_adds_the_training_state_to_a_step_that_was_saved_without(model, tmp_path):
    flags = in_second_step(tmp_path, "calls.pop() / 0") | {"save_state_limit": 0}
    assert hybrid_grpo(train_words(model, tmp_path, **flags)).status == 2
    assert Manifest.read(tmp_path / "run/checkpoint-1").is_resumable
    run = train(model, tmp_path, max_steps=2, **in_second_step(tmp_path, "pass") | AUTO)
    assert [line["step"] for line in read_lines(run / "resumes.jsonl")] == [1]


def test_the_best_checkpoint_is_named_linked_and_kept(model, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(
        "calls = []\ndef checksum(completions): calls.append(1); return [-abs(len(calls) - 4.0)] * len(completions)"
    )
    flags = {"external_plugins": plugin, "eval_steps": 1, "split_dataset_ratio": 0.2, "max_steps": 4}
    outcome, run = hybrid_grpo(train_words(model, tmp_path, save_total_limit=2, **SMALL | flags)), tmp_path / "run"
    rewards = {line["step"]: line["eval_reward"] for line in read_lines(run / "logging.jsonl") if "eval_reward" in line}
    assert list(checkpoints_in(run)) == [4, max(rewards, key=rewards.get)] == [4, 2]
    assert (run / "best").readlink() == Path("checkpoint-2")
    assert json.loads((run / "best/hybrid_grpo.json").read_text())["eval_reward"] == rewards[2]
    named = [line.split()[1] for line in outcome.output.splitlines() if line.startswith("best ")]
    assert named == [str(run / f"checkpoint-{step}") for step in (1, 2, 2)]  # as it changes, and at the end
