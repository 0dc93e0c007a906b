"""How many ranks to start, and where: NPROC_PER_NODE and its companions."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from hybrid_grpo.runtime import srun
from hybrid_grpo.runtime.errors import UserError


def started_by_launcher() -> bool:
    """Whether this process is already one rank of a job, of torchrun's or of srun's."""
    return has_rank_variables() or srun.tasks_are_ranks(os.environ)


def has_rank_variables() -> bool:
    """Some schedulers set RANK per node, but not LOCAL_RANK."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def rank_variables() -> Mapping[str, str]:
    """RANK, WORLD_SIZE and torchrun's other variables, in a process that a launcher started."""
    return os.environ if has_rank_variables() else srun.rank_variables(os.environ)


@dataclass(frozen=True)
class Node:
    """This node's place in a job."""

    ranks: int
    index: int = 0
    count: int = 1

    @property
    def world_size(self) -> int:
        return self.ranks * self.count

    @classmethod
    def from_environment(cls, variables: Mapping[str, str]) -> "Node":
        node = cls(
            _count(variables, "NPROC_PER_NODE", 1), _count(variables, "NODE_RANK", 0), _count(variables, "NNODES", 1)
        )
        if node.index >= node.count:
            raise UserError(f"NODE_RANK={node.index} needs NNODES over {node.index}. Nodes count from 0.")
        missing = [name for name in ("NODE_RANK", "MASTER_ADDR", "MASTER_PORT") if not variables.get(name)]
        if node.count > 1 and missing:
            raise UserError(f"NNODES={node.count} needs {' and '.join(missing)} too. Set that on every node.")
        if (tasks := srun.task_count(variables)) > node.count:
            raise UserError(
                f"srun started {tasks} tasks, and each would start ranks of its own. Unset NPROC_PER_NODE and NNODES "
                "to make each task a rank, or start one task per node and set NNODES to their number."
            )
        return node


def _count(variables: Mapping[str, str], name: str, least: int) -> int:
    text = variables.get(name, "").strip() or str(least)
    if not text.isdecimal() or int(text) < least:
        raise UserError(f"{name}={text} can't be used. Set it to a whole number of at least {least}.")
    return int(text)
