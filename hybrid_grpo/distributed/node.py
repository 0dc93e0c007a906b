"""Reads a process's place in a job from the variables of torchrun, srun or NPROC_PER_NODE."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hybrid_grpo.errors import UserError

PORTS = range(20000, 32000)  # below Linux's ephemeral ports
PORTS_PER_JOB = 7  # consecutive steps of a job get different ports


def started_by_launcher() -> bool:
    """Return whether torchrun or srun started this process as a rank."""
    return has_rank_variables() or srun_tasks_are_ranks(os.environ)


def has_rank_variables() -> bool:
    """Return whether torchrun's variables are set. RANK alone is not enough: some schedulers set it per node."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def rank_variables() -> Mapping[str, str]:
    """Return RANK, WORLD_SIZE and torchrun's other variables, in a process that torchrun or srun started."""
    return os.environ if has_rank_variables() else srun_rank_variables(os.environ)


@dataclass(frozen=True)
class Node:
    """This node's place in a job."""

    ranks: int  # on each node
    index: int = 0
    count: int = 1

    @property
    def world_size(self) -> int:
        return self.ranks * self.count

    def global_rank(self, local_rank: int) -> int:
        return self.index * self.ranks + local_rank

    def rank_variables(self, local_rank: int) -> dict[str, str]:
        """Return the variables that torchrun would set for one of this node's ranks."""
        return {
            "RANK": str(self.global_rank(local_rank)),
            "LOCAL_RANK": str(local_rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.ranks),
        }

    @classmethod
    def from_environment(cls, variables: Mapping[str, str]) -> "Node":
        """Read NPROC_PER_NODE, NODE_RANK and NNODES, and check that they describe a job that can start."""
        node = cls(
            _read_count(variables, "NPROC_PER_NODE", 1),
            _read_count(variables, "NODE_RANK", 0),
            _read_count(variables, "NNODES", 1),
        )
        if node.index >= node.count:
            raise UserError(f"NODE_RANK={node.index} needs NNODES over {node.index}. Nodes count from 0.")
        missing = [name for name in ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT") if not variables.get(name)]
        if node.count > 1 and missing:
            raise UserError(f"NNODES={node.count} needs {' and '.join(missing)} too. Set that on every node.")
        if (tasks := srun_task_count(variables)) > node.count:
            raise UserError(
                f"srun started {tasks} tasks, and each would start ranks of its own. Unset NPROC_PER_NODE and NNODES "
                "to make each task a rank, or start one task per node and set NNODES to their number."
            )
        return node


def srun_task_count(variables: Mapping[str, str]) -> int:
    """Return how many copies of this command srun started.

    The variables alone don't say: whatever is started or submitted from an `srun --pty` shell inherits the shell's.
    """
    tasks = int(variables.get("SLURM_STEP_NUM_TASKS", 1))
    return 1 if tasks > 1 and (_is_typed_in_shell(variables) or _is_in_batch_script(variables)) else tasks


def srun_tasks_are_ranks(variables: Mapping[str, str]) -> bool:
    """Return whether srun started one task per rank, rather than one launcher per node."""
    return srun_task_count(variables) > 1 and not (variables.get("NPROC_PER_NODE") or variables.get("NNODES"))


def srun_rank_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that torchrun would have set for this srun task."""
    tasks = _tasks_per_node(variables)
    address = _first_host(variables["SLURM_STEP_NODELIST"]) if len(tasks) > 1 else "127.0.0.1"
    port = PORTS[(int(variables["SLURM_JOB_ID"]) * PORTS_PER_JOB + int(variables["SLURM_STEP_ID"])) % len(PORTS)]
    return {
        "RANK": variables["SLURM_PROCID"],
        "LOCAL_RANK": variables["SLURM_LOCALID"],
        "WORLD_SIZE": str(sum(tasks)),
        "LOCAL_WORLD_SIZE": str(tasks[int(variables["SLURM_NODEID"])]),
        "MASTER_ADDR": variables.get("MASTER_ADDR") or address,
        "MASTER_PORT": variables.get("MASTER_PORT") or str(port),
    }


def check_srun_placement(variables: Mapping[str, str]) -> None:
    """Refuse unequal numbers of tasks per node, and ranks that are not consecutive within a node.

    Layouts assume equal nodes, and keep tensor parallelism within a node by giving it consecutive ranks.
    """
    tasks = _tasks_per_node(variables)
    if len(set(tasks)) > 1:
        raise UserError(f"srun put {tasks} tasks on the nodes, which need equal numbers. Give it --ntasks-per-node.")
    if int(variables["SLURM_PROCID"]) // tasks[0] != int(variables["SLURM_NODEID"]):
        raise UserError("srun put neighbouring ranks on different nodes. Give it --distribution=block.")


def _is_typed_in_shell(variables: Mapping[str, str]) -> bool:
    """Return whether the task is a shell on srun's terminal, which gives each command a process group of its own."""
    task = variables.get("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in variables or task == str(os.getpgrp()):
        return False
    try:
        return Path(f"/proc/{task}/fd/0").readlink().is_relative_to("/dev/pts")
    except OSError:  # a container hides the task, so ask for this process's controlling terminal
        return process_status("self")[4] != "0"


def _is_in_batch_script(variables: Mapping[str, str]) -> bool:
    """Return whether the cgroup, or else the title of the task's slurmstepd, names the job's batch step."""
    job = variables.get("SLURM_JOB_ID")
    try:
        if f"/job_{job}/step_batch" in Path("/proc/self/cgroup").read_text():
            return True
        parent = process_status(variables.get("SLURM_TASK_PID", "self"))[1]
        return f"[{job}.batch".encode() in Path(f"/proc/{parent}/cmdline").read_bytes()
    except OSError:  # /proc may hide root's processes
        return False


def process_status(pid: str) -> list[str]:
    """Return the fields of /proc/PID/stat after the name: state, parent, group, session, terminal and more."""
    return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()


def _tasks_per_node(variables: Mapping[str, str]) -> list[int]:
    """Return the number of tasks on each node. SLURM writes [2, 2, 2, 1] as 2(x3),1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]


def _first_host(hosts: str) -> str:
    """Return the first host of a SLURM node list: gpu01 for gpu[01-04,07],big3."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]


def _read_count(variables: Mapping[str, str], name: str, minimum: int) -> int:
    text = variables.get(name, "").strip() or str(minimum)
    if not text.isdecimal() or int(text) < minimum:
        raise UserError(f"{name}={text} can't be used. Set it to a whole number of at least {minimum}.")
    return int(text)
