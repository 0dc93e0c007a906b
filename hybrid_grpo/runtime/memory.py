"""What a rank's device has and has used: a GPU's memory, or on a CPU the host's."""

import resource

import psutil
import torch

from hybrid_grpo.runtime.world import World


def free_bytes(world: World) -> int:
    if world.device.type == "cpu":
        return psutil.virtual_memory().available // world.local_size
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(world.device)[0]


def peak_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.cuda.max_memory_allocated(device)
