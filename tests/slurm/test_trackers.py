"""Trackers on a real SLURM, where a job is preempted."""

import pytest

from tests.slurm.cluster import wait_for
from tests.slurm.test_jobs import Job, cluster, held_words, model, running_cluster, saved  # noqa: F401
from tests.support.command import read_lines
from tests.support.trackers import offline_variables, wandb_core

pytestmark = pytest.mark.timeout(1800)


def test_a_preempted_job_saves_although_sigterm_ends_wandb(cluster, model, tmp_path):  # noqa: F811
    words = held_words(model, tmp_path, report_to=["wandb", "tensorboard"])
    job = Job(cluster, tmp_path, words, ranks=2, **offline_variables(tmp_path))
    job.await_file("held")
    # This cluster signals only the tasks. With proctrack/linuxproc or SignalChildrenProcesses, wandb gets SIGTERM too.
    wandb_core(cluster._holder.pid).terminate()
    cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=sleep 600")
    wait_for(lambda: cluster.job(job.number).get("PreemptTime", "None") != "None", cluster.log)
    (tmp_path / "hold").unlink()
    wait_for(lambda: cluster.job(job.number)["JobState"] == "PENDING" or job.has_ended(), job.output)

    assert cluster.job(job.number)["JobState"] == "PENDING", job.output()
    last = read_lines(tmp_path / "run/logging.jsonl")[-1]["step"]
    assert saved(tmp_path) == [f"checkpoint-{last}"], job.output()
    assert job.output().count("Warning: wandb") == 1 and "Traceback" not in job.output(), job.output()
