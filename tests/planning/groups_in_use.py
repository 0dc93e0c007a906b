"""A reward plugin that writes down the groups for which this rank would hold an NCCL communicator on a GPU."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

from hybrid_grpo.distributed.world import NO_TIMEOUT


def notes_groups(completion_ids):
    # torch makes a communicator at a group's first collective. These two kinds of group are gloo's on a GPU too.
    found = [
        group.group_desc
        for group in dist.distributed_c10d._world.pg_map
        if group.size() > 1 and group._get_sequence_number_for_group() and group.group_desc != NO_TIMEOUT
        if not group.group_desc.endswith("GLOO")
    ]
    # vLLM makes its own at once, for each group that has a device communicator.
    if state := sys.modules.get("vllm.distributed.parallel_state"):
        alive = [group for reference in state._groups.values() if (group := reference())]
        found = [name for name in found if name not in {group.cpu_group.group_desc for group in alive}]
        found += [f"vLLM {group.unique_name}" for group in alive if group.device_communicator]
    (Path(os.environ["GROUPS_FOLDER"]) / f"{dist.get_rank()}.json").write_text(json.dumps(found))
    return [sum(ids) % 11 for ids in completion_ids]
