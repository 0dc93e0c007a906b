"""Where vLLM runs: in every rank, in another's server, or in one that the trainer starts on GPUs that are left over."""

import re

from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.planning.cluster import Cluster
from hybrid_grpo.runtime.errors import UserError

# What a server takes from its own command.
SERVERS_OWN = ("vllm_tensor_parallel_size", "vllm_gpu_memory_utilization", "vllm_kv_cache_gb", "vllm_enforce_eager")


def place_sampler(asked: SamplerSettings, cluster: Cluster, visible_gpus: int) -> tuple[SamplerSettings, list[str]]:
    """Afterwards `vllm_device` is set only for a server that the trainer starts. Returns notices too."""
    placed, notices = asked, []
    if asked.vllm_device is not None:
        device, obstacle = _own_device(asked, cluster, visible_gpus)
        if obstacle is None:
            return asked.model_copy(update={"vllm_mode": "server", "vllm_device": device}), []
        placed, notices = asked.model_copy(update={"vllm_device": None}), [f"--vllm_device has no effect: {obstacle}."]
    if not placed.uses_server:
        return placed, notices
    given = [name for name in placed.model_dump(exclude_defaults=True) if name in SERVERS_OWN]
    notices += [f"--{name} has no effect with a server: give it to `hybrid-grpo rollout`." for name in given]
    return placed.model_copy(update={name: SamplerSettings.model_fields[name].default for name in given}), notices


def server_gpus(placed: SamplerSettings) -> range:
    """Those of the trainer's own server, as this process numbers them. Empty on a CPU."""
    _, _, first = str(placed.vllm_device).partition(":")
    return range(int(first), int(first) + (placed.vllm_tensor_parallel_size or 1)) if first else range(0)


def _own_device(asked: SamplerSettings, cluster: Cluster, visible_gpus: int) -> tuple[str, str | None]:
    """The server's first device, and what keeps the trainer from starting it there."""
    device, needed, taken = str(asked.vllm_device), asked.vllm_tensor_parallel_size or 1, cluster.ranks_per_node
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
        raise UserError(f"--vllm_device can't be {device!r}: use auto, or name a GPU as in cuda:7.")
    instead = "the server at --vllm_server_host samples" if asked.uses_server else "vLLM shares every rank's device"
    if "vllm_mode" in asked.model_fields_set and (device == "auto" or not asked.uses_server):
        return device, f"with --vllm_mode {asked.vllm_mode}, {instead}"
    if cluster.ranks > taken:
        return device, f"the job has several nodes, so {instead}"
    if device == "cpu":
        if cluster.on_gpu:
            raise UserError("--vllm_device cpu is for a trainer on the CPU. Use auto, or name a GPU as in cuda:7.")
        return device, None
    first = taken if device == "auto" else int(match[1] or 0)
    if not visible_gpus or (device == "auto" and first + needed > visible_gpus):
        spare = "no GPU is" if visible_gpus <= taken else f"fewer than {needed} GPUs are"
        return device, f"{spare} left over, so {instead}"
    if first < taken:
        return device, f"rank {first} trains on {device}, so {instead}"
    if first + needed > visible_gpus:
        raise UserError(
            f"--vllm_device {device} needs GPUs up to cuda:{first + needed - 1}, and {visible_gpus} are visible. "
            "Widen CUDA_VISIBLE_DEVICES, or use auto."
        )
    return f"cuda:{first}", None
