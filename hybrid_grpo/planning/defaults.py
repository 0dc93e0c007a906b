"""The defaults that depend on the hardware but need no memory plan: the dtype, the sampler, and where it runs."""

import re
from importlib.util import find_spec

from hybrid_grpo.config.commands import EvalSettings
from hybrid_grpo.config.engines import VLLM_MAX_TEMPERATURE, ParallelDims, SamplerSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import UserError, notify, notify_no_effect
from hybrid_grpo.models.lora import check_vllm_lora
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.planning.fp8 import check_vllm_fp8
from hybrid_grpo.planning.hardware import Cluster
from hybrid_grpo.planning.layouts import check_sampler_layout, check_trainer_layout

LEARNING_RATES = {"full": 1e-5, "lora": 1e-4}
# An external server takes these from its own command line.
SERVER_FLAGS = (
    "vllm_tensor_parallel_size",
    "vllm_gpu_memory_utilization",
    "vllm_kv_cache_gb",
    "vllm_max_num_seqs",
    "vllm_enforce_eager",
)


def fill_defaults(asked: Settings, spec: ModelSpec, cluster: Cluster) -> Settings:
    """Check the layout flags and fill in the defaults. The flags that the planner chooses stay None."""
    check_trainer_layout(spec, cluster.ranks, asked.parallel)
    sampler = asked.sampler
    if uses_vllm(sampler, cluster):
        sampler = place_sampler(sampler, cluster, gpu_count())
    dtype, learning_rate = default_dtype(asked.model.torch_dtype, cluster), asked.optimizer.learning_rate
    sampler = fill_sampler_defaults(sampler, asked.sampling.temperature, spec, cluster, dtype, asked.hardware.gpu)
    colocated = sampler.use_vllm and not sampler.uses_server
    if colocated and not cluster.on_gpu:
        trainer_tp_size = ParallelDims.given(asked.parallel).tp
        check_sampler_layout(spec, cluster.ranks, sampler.vllm_tensor_parallel_size or trainer_tp_size)
    if sampler.use_vllm and asked.model.tuner_type == "lora":
        check_vllm_lora(asked.model.lora_rank, float32=dtype == "float32", on_gpu=cluster.on_gpu)
    return asked.changed(
        **sampler.model_dump(),
        torch_dtype=dtype,
        sleep_level=asked.memory.sleep_level if colocated else 0,
        offload_optimizer=_offload_optimizer(asked),
        learning_rate=LEARNING_RATES[asked.model.tuner_type] if learning_rate is None else learning_rate,
    )


def default_dtype(given: str | None, cluster: Cluster) -> str:
    return given or ("bfloat16" if cluster.on_gpu else "float32")


def fill_sampler_defaults(
    asked: SamplerSettings, temperature: float, spec: ModelSpec, cluster: Cluster, dtype: str, gpu: str | None = None
) -> SamplerSettings:
    """Choose between vLLM and transformers, and check the sampler's flags against that choice."""
    if asked.router_replay and not spec.experts:
        raise UserError("--router_replay is for a mixture of experts, and this model has none. Leave it out.")
    if asked.router_replay and not uses_vllm(asked, cluster):
        raise UserError("--router_replay needs vLLM, which reports the experts that it chose. Pass --use_vllm true.")
    if not uses_vllm(asked, cluster):
        unset = {"vllm_gpu_memory_utilization": None, "vllm_kv_cache_gb": None, "vllm_tensor_parallel_size": 1}
        given = [name for name in asked.non_default_flags() if name.startswith("vllm_")]
        notify_no_effect([name for name in given if getattr(asked, name) != unset.get(name)], "without --use_vllm true")
        return asked.changed(**unset, use_vllm=False)
    if find_spec("vllm") is None:
        raise UserError("--use_vllm true, but vLLM is not installed. Install it, or pass --use_vllm false.")
    check_vllm_temperature("temperature", temperature)
    if cluster.on_gpu and dtype == "float32" and spec.state_bytes(tp=1, itemsize=1):
        raise UserError(
            "vLLM's GPU kernel for this model's linear attention doesn't take float32. Pass --torch_dtype bfloat16, "
            "or --use_vllm false."
        )
    is_elsewhere = asked.uses_server and asked.vllm_device is None  # that server checks its own GPUs
    if cluster.on_gpu and spec.quantization and not is_elsewhere:
        check_vllm_fp8(spec.quantization, dtype, gpu)
    if asked.vllm_gpu_memory_utilization and asked.vllm_kv_cache_gb:
        raise UserError("--vllm_gpu_memory_utilization and --vllm_kv_cache_gb both size the KV cache. Give only one.")
    check_sampler_layout(spec, asked.tp_size if asked.uses_server else cluster.ranks, asked.tp_size)
    utilization = asked.vllm_gpu_memory_utilization
    if utilization and not cluster.on_gpu:
        notify("--vllm_gpu_memory_utilization has no effect on a CPU: the KV cache is sized for the batch.")
        utilization = None
    if asked.vllm_device is not None and not asked.uses_server:
        notify("--vllm_device has no effect: vLLM shares every rank's GPU, so NPROC_PER_NODE can be all GPUs.")
    return asked.changed(use_vllm=True, vllm_gpu_memory_utilization=utilization)


def check_vllm_temperature(flag: str, temperature: float) -> None:
    if temperature > VLLM_MAX_TEMPERATURE:
        raise UserError(f"--{flag}: vLLM takes at most {VLLM_MAX_TEMPERATURE}. Lower it, or pass --use_vllm false.")


def place_sampler(asked: SamplerSettings, cluster: Cluster, visible_gpus: int) -> SamplerSettings:
    """Decide where vLLM runs. In the result, `vllm_device` is set only if the trainer is to start its own server."""
    placed = asked
    if asked.vllm_device is not None:
        device, obstacle = _server_device(asked, cluster, visible_gpus)
        if obstacle is None:
            return asked.changed(vllm_mode="server", vllm_device=device)
        notify(f"--vllm_device has no effect: {obstacle}.")
        placed = asked.changed(vllm_device=None)
    if not placed.uses_server:
        return placed
    given = [name for name in placed.non_default_flags() if name in SERVER_FLAGS]
    notify_no_effect(given, "with a server: give it to `hybrid-grpo rollout`")
    return placed.changed(**{name: SamplerSettings.model_fields[name].default for name in given})


def server_gpus(placed: SamplerSettings) -> range:
    """Return the GPUs of the trainer's own server, as this process numbers them. Empty on a CPU."""
    _, _, first = str(placed.vllm_device).partition(":")
    return range(int(first), int(first) + placed.tp_size) if first else range(0)


def longest_completion(settings: Settings | EvalSettings) -> tuple[int, str]:
    """Return the most tokens that the sampler adds to a prompt, in training or evaluation, and their flag."""
    trained = settings.episodes.length(settings.sampling.max_completion_length)
    evaluated = settings.evaluation.eval_max_completion_length or 0
    return (
        (evaluated, "eval_max_completion_length") if evaluated > trained else (trained, settings.episodes.length_flag)
    )


def prompt_limit(
    model_limit: int,
    sampler: SamplerSettings,
    completion_tokens: int,
    max_length: int | None,
    flag: str = "max_completion_length",
) -> int:
    """Return the most tokens that a prompt may have, leaving room for a completion of full length."""
    limit, source = model_limit, "the model's max_position_embeddings"
    if sampler.use_vllm and (asked := sampler.vllm_max_model_len):
        if asked > model_limit:
            raise UserError(f"--vllm_max_model_len {asked} is over the model's {model_limit} positions. Lower it.")
        limit, source = asked, "--vllm_max_model_len"
    room = limit - completion_tokens
    if room < 1:
        raise UserError(
            f"--{flag} {completion_tokens} leaves no room for a prompt: {source} is {limit}. Lower --{flag}. "
            "Shortening each completion to fit after its prompt is not supported."
        )
    return min(room, max_length or room)


def _server_device(asked: SamplerSettings, cluster: Cluster, visible_gpus: int) -> tuple[str, str | None]:
    """Return the server's first device, and the reason why the trainer can't start a server there, if any."""
    device, needed, taken = str(asked.vllm_device), asked.tp_size, cluster.ranks_per_node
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


def uses_vllm(asked: SamplerSettings, cluster: Cluster) -> bool:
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
