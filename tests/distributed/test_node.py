"""Which rank a process is, and which GPU it takes."""

import os
import subprocess
from contextlib import contextmanager

import pytest
import torch

from hybrid_grpo.distributed.node import Node, check_srun_placement, srun_rank_variables, srun_tasks_are_ranks
from hybrid_grpo.distributed.world import World, check_gpus
from hybrid_grpo.errors import UserError
from tests.support.ranks import in_fresh_process

TASK = {
    "SLURM_JOB_ID": "4711",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[01-03]",
    "SLURM_STEP_NUM_TASKS": "24",
    "SLURM_STEP_TASKS_PER_NODE": "8(x3)",
    "SLURM_NODEID": "1",
    "SLURM_PROCID": "11",
    "SLURM_LOCALID": "3",
}


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu[01-03]", "gpu01"),
        ("a,b,c", "a"),
        ("n[7,9],m1", "n7"),
        ("r[2-3]n[08,10]-ib", "r2n08-ib"),
        ("x,y[1-2]", "x"),
    ],
)
def test_tasks_meet_on_the_first_node(hosts, first):
    assert srun_rank_variables(TASK | {"SLURM_STEP_NODELIST": hosts})["MASTER_ADDR"] == first


def test_neighbouring_jobs_and_their_steps_get_different_ports():
    steps = [TASK | {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in range(500) for step in range(4)]
    assert len({srun_rank_variables(step)["MASTER_PORT"] for step in steps}) == len(steps)


@pytest.mark.parametrize(
    ("change", "fix"),
    [({"SLURM_STEP_TASKS_PER_NODE": "9(x2),6"}, "--ntasks-per-node"), ({"SLURM_PROCID": "4"}, "--distribution=block")],
)
def test_uneven_or_scattered_tasks_are_refused(change, fix):
    check_srun_placement(TASK)
    with pytest.raises(UserError, match=fix):
        check_srun_placement(TASK | change)


@contextmanager
def task_reading(stdin):
    """Yields the variables of a task that has SLURM_PTY_PORT, its own or an inherited one."""
    with subprocess.Popen(["sleep", "60"], stdin=stdin) as task:
        try:
            yield TASK | {"SLURM_PTY_PORT": "40000", "SLURM_TASK_PID": str(task.pid)}
        finally:
            task.kill()


def test_a_command_typed_in_an_interactive_shell_waits_for_no_other_task():
    ends = os.openpty()
    with task_reading(ends[1]) as shell:
        assert not srun_tasks_are_ranks(shell)
        assert Node.from_environment(shell | {"NPROC_PER_NODE": "8"}) == Node(8)
    for end in ends:
        os.close(end)


def test_tasks_that_inherit_an_interactive_shells_port_are_ranks():
    with task_reading(subprocess.PIPE) as task:
        assert srun_tasks_are_ranks(task)


def test_tasks_that_would_each_start_ranks_are_refused():
    assert not srun_tasks_are_ranks(TASK | {"NPROC_PER_NODE": "8"})
    with pytest.raises(UserError, match="srun started 24 tasks"):
        Node.from_environment(TASK | {"NPROC_PER_NODE": "8"})


def test_each_rank_needs_a_gpu_of_its_own_unless_none_has_one():
    check_gpus([None, None])
    check_gpus(["a", "b"])
    with pytest.raises(UserError, match="Ranks 0 and 2 would share a GPU"):
        check_gpus(["a", "b", "a"])
    with pytest.raises(UserError, match="Rank 1 sees no GPU"):
        check_gpus(["a", None])


def join_with_a_local_rank_past_the_visible_gpus(folder):
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK=str(torch.cuda.device_count()))
    world = World.join(f"file://{folder}/rendezvous")
    world.check_devices()
    world.leave()
    return str(world.device), os.environ["LOCAL_RANK"]


@pytest.mark.gpu
def test_a_task_that_sees_only_its_own_gpu_gives_vllm_that_index(tmp_path):
    assert in_fresh_process(join_with_a_local_rank_past_the_visible_gpus, tmp_path) == ("cuda:0", "0")
