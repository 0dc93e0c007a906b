"""The defaults that need no plan, the refusal of flags that can't work, and notices for those with no effect."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

from hybrid_grpo.config.engines import VLLM_MAX_TEMPERATURE, SamplerSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.lora import check_vllm_lora
from hybrid_grpo.models.spec import Dimensions
from hybrid_grpo.planning.hardware import Cluster
from hybrid_grpo.planning.layouts import check_sampler_layout, check_trainer_layout, may_split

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


LEARNING_RATES = {"full": 1e-5, "lora": 1e-4}


@dataclass(frozen=True)
class Choices[T]:
    settings: T
    notices: tuple[str, ...]


def with_defaults(asked: Settings, dims: Dimensions, cluster: Cluster) -> Choices[Settings]:
    """What the planner is to choose stays None."""
    tp, rate = asked.parallel.tensor_model_parallel_size or 1, asked.optimizer.learning_rate
    check_trainer_layout(dims, cluster.ranks, asked.parallel)
    placed, placement_notices = asked.sampler, list[str]()
    if _uses_vllm(placed, cluster):
        placed, placement_notices = place_sampler(placed, cluster, gpu_count())
    sampler = sampler_defaults(placed, asked.sampling.temperature, dims, cluster)
    colocates = sampler.settings.use_vllm and not placed.uses_server
    if colocates and not cluster.on_gpu:
        check_sampler_layout(dims, cluster.ranks, sampler.settings.vllm_tensor_parallel_size or tp)
    dtype = default_dtype(asked.model.torch_dtype, cluster)
    if sampler.settings.use_vllm and asked.model.tuner_type == "lora":
        check_vllm_lora(asked.model.lora_rank, float32=dtype == "float32", on_gpu=cluster.on_gpu)
    settings = asked.changed(
        **sampler.settings.model_dump(),
        torch_dtype=dtype,
        sleep_level=asked.memory.sleep_level if colocates else 0,
        offload_optimizer=_offload_optimizer(asked),
        learning_rate=LEARNING_RATES[asked.model.tuner_type] if rate is None else rate,
    )
    return Choices(settings, (*placement_notices, *sampler.notices, *_notices(asked, settings)))


def default_dtype(given: str | None, cluster: Cluster) -> str:
    return given or ("bfloat16" if cluster.on_gpu else "float32")


def sampler_defaults(
    asked: SamplerSettings, temperature: float, dims: Dimensions, cluster: Cluster
) -> Choices[SamplerSettings]:
    if asked.router_replay and not dims.experts:
        raise UserError("--router_replay is for a mixture of experts, and this model has none. Leave it out.")
    if asked.router_replay and not _uses_vllm(asked, cluster):
        raise UserError("--router_replay needs vLLM, which reports the experts that it chose. Pass --use_vllm true.")
    if not _uses_vllm(asked, cluster):
        unset = {"vllm_gpu_memory_utilization": None, "vllm_kv_cache_gb": None, "vllm_tensor_parallel_size": 1}
        given = [name for name in asked.model_dump(exclude_defaults=True) if name.startswith("vllm_")]
        notices = [
            f"--{name} has no effect without --use_vllm true."
            for name in given
            if getattr(asked, name) != unset.get(name)
        ]
        return Choices(asked.model_copy(update=unset | {"use_vllm": False}), tuple(notices))
    if find_spec("vllm") is None:
        raise UserError("--use_vllm true, but vLLM is not installed. Install it, or pass --use_vllm false.")
    if temperature > VLLM_MAX_TEMPERATURE:
        raise UserError(
            f"--temperature: vLLM takes at most {VLLM_MAX_TEMPERATURE}. Lower it, or pass --use_vllm false."
        )
    if asked.vllm_gpu_memory_utilization and asked.vllm_kv_cache_gb:
        raise UserError("--vllm_gpu_memory_utilization and --vllm_kv_cache_gb both size the KV cache. Give only one.")
    tp = asked.vllm_tensor_parallel_size or 1
    check_sampler_layout(dims, tp if asked.uses_server else cluster.ranks, tp)
    share, notices = asked.vllm_gpu_memory_utilization if cluster.on_gpu else None, []
    if share != asked.vllm_gpu_memory_utilization:
        notices.append("--vllm_gpu_memory_utilization has no effect on a CPU: the KV cache is sized for the batch.")
    if asked.vllm_device is not None and not asked.uses_server:
        notices.append("--vllm_device has no effect: vLLM shares every rank's GPU, so NPROC_PER_NODE can be all GPUs.")
    return Choices(asked.model_copy(update={"use_vllm": True, "vllm_gpu_memory_utilization": share}), tuple(notices))


def prompt_limit(
    model_limit: int,
    sampler: SamplerSettings,
    completion_tokens: int,
    max_length: int | None,
    flag: str = "max_completion_length",
) -> int:
    """The longest prompt that leaves room for a whole completion."""
    limit, source = model_limit, "the model's max_position_embeddings"
    if sampler.use_vllm and (asked := sampler.vllm_max_model_len):
        if asked > model_limit:
            raise UserError(f"--vllm_max_model_len {asked} is over the model's {model_limit} positions. Lower it.")
        limit, source = asked, "--vllm_max_model_len"
    room = limit - completion_tokens
    if room < 1:
        raise UserError(
            f"--{flag} {completion_tokens} leaves no room for a prompt: {source} is {limit}. Lower --{flag}."
        )
    return min(room, max_length or room)


def _uses_vllm(asked: SamplerSettings, cluster: Cluster) -> bool:
    if asked.use_vllm is not None:
        return asked.use_vllm
    return asked.uses_server or asked.vllm_device == "cpu" or (cluster.on_gpu and find_spec("vllm") is not None)


def _offload_optimizer(asked: Settings) -> bool | None:
    stage = asked.parallel.deepspeed or ""
    if not stage.endswith("_offload"):
        return asked.memory.offload_optimizer
    if asked.memory.offload_optimizer is False:
        raise UserError(
            f"--deepspeed {stage} offloads the optimizer, and --offload_optimizer false forbids that. Leave one out."
        )
    return True


def _notices(asked: Settings, settings: Settings) -> list[str]:
    notices = []
    if stage := asked.parallel.deepspeed:
        model = "the planner may split the model" if may_split(asked) else "the planner keeps the model whole"
        place = ", on the host" if stage.endswith("_offload") else ""
        notices.append(f"--deepspeed {stage} means Megatron's distributed optimizer{place}; {model}.")
    if asked.parallel.ds3_gather_for_generation is not None:
        notices.append("--ds3_gather_for_generation has no effect: --vllm_tensor_parallel_size splits the sampler.")
    if asked.memory.sleep_level and not settings.sampler.use_vllm:
        notices.append("--sleep_level has no effect without --use_vllm true.")
    if asked.memory.sleep_level and settings.sampler.uses_server:
        notices.append("--sleep_level has no effect with a server, which has GPUs of its own.")
    if not settings.sampler.uses_server:
        given = asked.server.model_dump(exclude_defaults=True)
        notices += [f"--{name} has no effect without --vllm_mode server." for name in given]
    return notices
