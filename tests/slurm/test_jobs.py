"""The shipped sbatch script, and srun alone, on a real SLURM that has no network."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.slurm.cluster import started, wait_for, why_unavailable
from tests.support.command import read_lines, train_words
from tests.support.early_exit import EXITS_TOGETHER
from tests.support.replay import assert_replays
from tests.support.tiny import write_tiny_model

SCRIPT = Path(__file__).parents[2] / "launch/train.sbatch"
pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def running_cluster():
    if reason := why_unavailable():
        (pytest.fail if os.environ.get("HYBRID_GRPO_REQUIRE_SLURM") else pytest.skip)(f"No SLURM: {reason}.")
    with started() as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.run("scancel", "--me")
    running_cluster.run("scancel", "--me", "--full", "--signal=KILL", check=False)
    wait_for(running_cluster.is_idle, running_cluster.log)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


class Job:
    def __init__(self, cluster, folder, words, nodes=1, ranks=1, **variables):
        self.cluster, self.folder = cluster, folder
        options = [f"--nodes={nodes}", f"--gpus-per-node={ranks}", f"--ntasks-per-node={ranks}"]
        command = ["sbatch", "--parsable", f"--output={folder}/output", *options, SCRIPT, *words[1:]]
        variables = {"PYTHON": sys.executable, "TEST_FOLDER": str(folder)} | variables
        self.number = cluster.run(*command, **variables).stdout.strip()

    def output(self):
        return path.read_text() if (path := self.folder / "output").exists() else ""

    def has_ended(self):
        return self.cluster.job(self.number)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def await_file(self, name):
        wait_for(lambda: (self.folder / name).exists() or self.has_ended(), self.output)
        assert (self.folder / name).exists(), self.output()

    def end(self):
        """Its last state, how often it was requeued, and its exit status."""
        wait_for(self.has_ended, self.output)
        fields = self.cluster.job(self.number)
        return fields["JobState"], int(fields["Restarts"]), int(fields["ExitCode"].split(":")[0])


def held_words(model, folder, save_steps=100, **flags):
    """A run that waits in its second step while folder/hold exists."""
    (folder / "hold").touch()
    plugin = Path(__file__).with_name("plugin.py")
    return train_words(model, folder, external_plugins=plugin, reward_funcs="held", save_steps=save_steps, **flags)


def saved(folder):
    return sorted(path.name for path in (folder / "run").glob("checkpoint-*"))


def test_a_warned_job_saves_requeues_and_completes_with_every_step_once(cluster, model, tmp_path):
    words = held_words(model, tmp_path, save_steps=1, max_steps=4, use_vllm=True, tensor_model_parallel_size=2)
    job = Job(cluster, tmp_path, words, nodes=2)
    job.await_file("held")
    cluster.run("scancel", "--batch", "--signal=USR1", job.number)
    job.await_file(f"run/.slurm/{job.number}/stop-0")
    (tmp_path / "hold").unlink()

    assert job.end() == ("COMPLETED", 1, 0), job.output()
    assert job.output().count("Stopped on request after step 1 ") == 1, job.output()
    assert "Traceback" not in job.output()
    assert [line["step"] for line in read_lines(tmp_path / "run/logging.jsonl")] == [1, 2, 3, 4]
    assert_replays(tmp_path / "run")
    caches = (tmp_path / "caches").read_text().splitlines()
    assert {Path(cache).parent for cache in caches} == {cluster.folder / "hybrid-grpo-0-head"}


def test_a_preempted_job_saves_and_returns_to_the_queue(cluster, model, tmp_path):
    job = Job(cluster, tmp_path, held_words(model, tmp_path))
    job.await_file("held")
    cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=sleep 600")
    wait_for(lambda: cluster.job(job.number).get("PreemptTime", "None") != "None", cluster.log)
    wait_for(lambda: cluster.job(job.number)["JobState"] == "PENDING" or job.has_ended(), job.output)
    assert cluster.job(job.number)["JobState"] == "PENDING", job.output()
    assert saved(tmp_path) == ["checkpoint-1"]


def test_a_cancelled_job_saves_through_torchrun_and_is_not_requeued(cluster, model, tmp_path):
    job = Job(cluster, tmp_path, held_words(model, tmp_path), LAUNCHER="torchrun")
    job.await_file("held")
    cluster.run("scancel", job.number)
    job.await_file(f"run/.slurm/{job.number}/stop-0")
    assert job.end()[:2] == ("CANCELLED", 0), job.output()
    assert saved(tmp_path) == ["checkpoint-1"], job.output()
    assert "Traceback" not in job.output()


@pytest.mark.parametrize("launcher", ["srun", "torchrun"])
def test_a_mistake_is_shown_once_and_not_requeued(cluster, model, tmp_path, launcher):
    job = Job(cluster, tmp_path, train_words(model, tmp_path, learning_rat=1), nodes=2, LAUNCHER=launcher)
    assert job.end() == ("FAILED", 0, 2), job.output()
    assert job.output().count("hybrid-grpo: error: ") == 1, job.output()
    # torchrun's agents race at their own exit barrier, whatever the ranks do, and the loser logs a traceback.
    ours = [line for line in job.output().splitlines() if "elastic/agent/server/api.py:" not in line]
    assert "Traceback" not in "\n".join(ours)


def test_a_crash_is_requeued_a_bounded_number_of_times(cluster, model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nos._exit(9)")  # before the slow imports
    words = train_words(model, tmp_path, output_dir=tmp_path / "lr[1,2] *")  # not to be read as a pattern
    job = Job(cluster, tmp_path, words, MAX_CRASHES="2", PYTHONPATH=str(tmp_path))
    wait_for(lambda: job.has_ended() or int(cluster.job(job.number)["Restarts"]) > 2, job.output)
    assert job.has_ended(), job.output()
    assert job.end() == ("FAILED", 2, 9), job.output()


def test_a_job_whose_folder_was_deleted_is_not_requeued(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import os, shutil\nshutil.rmtree('{tmp_path}/run')\nos._exit(1)")
    job = Job(cluster, tmp_path, ["train", f"--output_dir={tmp_path}/run"], PYTHONPATH=str(tmp_path))
    wait_for(lambda: job.has_ended() or cluster.job(job.number)["Restarts"] != "0", job.output)
    assert "was deleted or moved while the job ran" in job.output()
    assert job.end() == ("FAILED", 0, 2)


def test_ranks_that_all_exit_early_with_status_0_count_as_a_crash(cluster, model, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(EXITS_TOGETHER)
    job = Job(cluster, tmp_path, train_words(model, tmp_path, external_plugins=plugin), ranks=2, MAX_CRASHES="0")
    assert job.end() == ("FAILED", 0, 1), job.output()
    assert "exited with status 0 before they had finished" in job.output()


def test_a_job_that_outlasts_its_warning_is_requeued_at_the_time_limit(cluster, model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import time\nopen('{tmp_path}/started', 'w')\ntime.sleep(600)")
    job = Job(cluster, tmp_path, train_words(model, tmp_path), PYTHONPATH=str(tmp_path))
    job.await_file("started")
    cluster.run("scontrol", "update", f"JobId={job.number}", "EndTime=now+2")
    wait_for(lambda: cluster.job(job.number)["Restarts"] == "1" or job.has_ended(), job.output)
    assert cluster.job(job.number)["Restarts"] == "1", job.output()
    assert "Requeueing after the time limit" in job.output()


@pytest.mark.parametrize(
    ("given", "added"),
    [
        ([], "--resume_from_checkpoint auto --save_minutes 60"),
        (["--resume-from-checkpoint=other/checkpoint-3", "--save_minutes", "5"], ""),
        (["--system", "Mind --save_minutes"], "--resume_from_checkpoint auto --save_minutes 60"),
        (["--config=branch.yaml"], "--save_minutes 60"),
        (["--config", "args.json"], "--resume_from_checkpoint auto"),
    ],
    ids=["nothing", "flags", "flag-in-a-value", "config", "config-with-null"],
)
def test_the_script_adds_only_the_settings_that_the_user_left_out(cluster, tmp_path, given, added):
    (cluster.folder / "branch.yaml").write_text("# save_minutes: 5\nresume_from_checkpoint: other/checkpoint-3\n")
    (cluster.folder / "args.json").write_text('{\n  "resume_from_checkpoint": null,\n  "save_minutes": 5.0\n}\n')
    words = ["train", f"--output_dir={tmp_path}/run", *given]
    job = Job(cluster, tmp_path, words, PYTHON="echo")
    assert job.end() == ("COMPLETED", 0, 0), job.output()
    assert job.output().split() == " ".join(["-m", "hybrid_grpo", *words, added]).split()


def test_a_requeued_job_leaves_the_named_checkpoint_once_it_has_saved(cluster, tmp_path):
    """Its first attempt crashes, its second saves and stops, and its third ends."""
    (named := tmp_path / "run[1]/checkpoint-1").mkdir(parents=True)
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\necho "$*" >>{tmp_path}/commands\n'
        f"case $SLURM_RESTART_COUNT in 1) mkdir '{named.parent}/checkpoint-2'; exit 75;; 2) exit 0;; esac; exit 1\n"
    )
    python.chmod(0o755)
    words = ["train", "--resume_from_checkpoint", str(named), f"--output_dir={named.parent}"]
    job = Job(cluster, tmp_path, words, PYTHON=str(python))
    assert job.end() == ("COMPLETED", 2, 0), job.output()
    commands = (tmp_path / "commands").read_text()
    assert re.findall(r"--resume_from_checkpoint (\S+)", commands) == [str(named), str(named), "auto"]


RANKS = """
import os, signal, time
from hybrid_grpo.distributed.node import started_by_launcher
from hybrid_grpo.distributed.launch import run_as_rank

def main(world):
    places = world.gather((world.rank, world.local_size, int(os.environ["LOCAL_RANK"])))
    if world.rank == 3:
        print(places, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(3600)

assert started_by_launcher()
run_as_rank(main)
"""


def test_the_tasks_of_a_bare_srun_meet_and_all_end_when_one_is_killed(cluster):
    options = ["--nodes=2", "--ntasks-per-node=2", "--gpus-per-task=1", "--time=10"]
    result = cluster.run("srun", *options, sys.executable, "-c", RANKS, check=False)
    assert "[(0, 2, 0), (1, 2, 1), (2, 2, 0), (3, 2, 1)]" in result.stdout
    assert "rank 3 is gone" in result.stdout
    assert result.returncode == 128 + 9


COUNT_TASKS = """#!{python}
import os, sys
from hybrid_grpo.distributed.node import srun_task_count
with open("{folder}/" + os.environ["CASE"], "a") as file:
    print(srun_task_count(os.environ), *(name for name in os.environ if name == "SLURM_CPU_BIND"), file=file)
"""
TYPED = """
CASE=typed ./count
CASE=detached setsid --wait ./count </dev/null
CASE=nested srun --overlap --ntasks=2 ./count
CASE=batch sbatch --wait --wrap='exec ./count'
CASE=script PYTHON=./count sbatch --wait --gpus-per-node=2 --ntasks-per-node=2 {script} --output_dir run
"""


def test_an_interactive_shells_variables_change_no_commands_number_of_ranks(cluster, tmp_path):
    (tmp_path / "count").write_text(COUNT_TASKS.format(python=sys.executable, folder=tmp_path))
    (tmp_path / "count").chmod(0o755)
    # With job control, as at a prompt. The other tasks of `srun --pty bash` end at once, having no input.
    (tmp_path / "typed.sh").write_text(f"[ $SLURM_PROCID = 0 ] || exit 0\nset -m\n{TYPED.format(script=SCRIPT)}")
    srun = f"srun --pty --nodes=1 --ntasks=3 --cpu-bind=none --time=5 --chdir={tmp_path}"
    for command in (f"{srun} bash typed.sh", f"CASE=direct {srun} ./count"):
        cluster.run("script", "--quiet", "--return", "--command", command, "/dev/null")
    expected = {"typed": [1], "detached": [1], "nested": [2, 2], "batch": [1], "script": [2, 2], "direct": [3, 3, 3]}
    lines = {case: (tmp_path / case).read_text().splitlines() for case in expected}
    assert {case: [int(line.split()[0]) for line in found] for case, found in lines.items()} == expected
    assert lines["script"] == ["2", "2"], "the shell's CPU binding reached the job"


@pytest.mark.parametrize("own_mount", [False, True])
def test_a_container_gets_the_hub_cache_and_the_compile_caches(cluster, tmp_path, own_mount):
    """There is no pyxis here, so srun refuses the command, which the shell's trace shows."""
    hub, home = tmp_path / "cache/huggingface", tmp_path / "cache"
    variables = {"HF_HOME": "", "HF_HUB_CACHE": "", "HF_DATASETS_CACHE": "", "XDG_CACHE_HOME": str(home)}
    variables |= {"CONTAINER_IMAGE": "image", "CONTAINER_MOUNTS": f"/data:{home}:ro" if own_mount else ""}
    job = Job(
        cluster, tmp_path, ["train", f"--output_dir={tmp_path}/run"], MAX_CRASHES="0", SHELLOPTS="xtrace", **variables
    )
    job.end()
    mounts = re.findall(r"^\+ srun .*--container-mounts=(\S+)", job.output(), re.MULTILINE)[0].split(",")
    assert (f"{hub}:{hub}" in mounts, hub.is_dir()) == (not own_mount, not own_mount), job.output()
    assert f"+ export HF_HOME={hub}\n" in job.output()
    assert mounts.count(f"{cluster.folder}:{cluster.folder}") == 2  # the working folder, and TMPDIR


@pytest.mark.parametrize("name", ["lr=1,beta=0", "12:30", "my run"])
def test_a_folder_that_a_mount_cannot_name_is_mounted_through_its_parent(cluster, tmp_path, name):
    words = ["train", f"--output_dir={tmp_path}/{name}/run"]
    job = Job(cluster, tmp_path, words, MAX_CRASHES="0", SHELLOPTS="xtrace", CONTAINER_IMAGE="image", HF_HOME="/tmp")
    job.end()
    mounts = re.findall(r"^\+ srun .*--container-mounts=(\S+)", job.output(), re.MULTILINE)[0].split(",")
    assert mounts[-1] == f"{tmp_path}:{tmp_path}"
    assert {mount.count(":") for mount in mounts} == {1}
