"""Fills in the settings that were left out, and refuses those that can't work on this model and machine."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from hybrid_grpo.algorithm.objectives import LOSS_TYPES
from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.architecture import Dimensions
from hybrid_grpo.planning.layouts import check_sampler_layout, check_trainer_layout
from hybrid_grpo.runtime.errors import UserError, did_you_mean

FULL_LEARNING_RATE = 1e-5
VLLM_MAX_TEMPERATURE = 2.0


@dataclass(frozen=True)
class Choices:
    settings: Settings
    notices: tuple[str, ...]


def choose(settings: Settings, dims: Dimensions, world_size: int, on_gpu: bool) -> Choices:
    if (loss_type := settings.loss.loss_type) not in LOSS_TYPES:
        hint = did_you_mean(loss_type, LOSS_TYPES)
        raise UserError(f"--loss_type {loss_type} is unknown.{hint} Use one of: {', '.join(LOSS_TYPES)}.")
    has_vllm = find_spec("vllm") is not None
    use_vllm = on_gpu and has_vllm if settings.sampler.use_vllm is None else settings.sampler.use_vllm
    if use_vllm and not has_vllm:
        raise UserError("--use_vllm true, but vLLM is not installed. Install it, or pass --use_vllm false.")
    if use_vllm and settings.sampling.temperature > VLLM_MAX_TEMPERATURE:
        raise UserError(
            f"--temperature: vLLM takes at most {VLLM_MAX_TEMPERATURE}. Lower it, or pass --use_vllm false."
        )
    tp_size = settings.parallel.tensor_model_parallel_size or 1
    pp_size = settings.parallel.pipeline_model_parallel_size or 1
    sampler_tp_size = (settings.sampler.vllm_tensor_parallel_size or tp_size) if use_vllm else 1
    check_trainer_layout(dims, world_size, tp_size, pp_size)
    check_sampler_layout(dims, world_size, sampler_tp_size)
    learning_rate = settings.optimizer.learning_rate
    chosen = settings.changed(
        torch_dtype=settings.model.torch_dtype or ("bfloat16" if on_gpu else "float32"),
        use_vllm=use_vllm,
        tensor_model_parallel_size=tp_size,
        pipeline_model_parallel_size=pp_size,
        sequence_parallel=bool(settings.parallel.sequence_parallel) and tp_size > 1,
        gradient_checkpointing=settings.parallel.gradient_checkpointing is not False,
        vllm_tensor_parallel_size=sampler_tp_size,
        vllm_gpu_memory_utilization=settings.sampler.vllm_gpu_memory_utilization if on_gpu else None,
        learning_rate=FULL_LEARNING_RATE if learning_rate is None else learning_rate,
        reward_weights=settings.rewards.reward_weights or [1.0] * len(settings.rewards.reward_funcs),
        output_dir=settings.output.output_dir or str(Path("output") / Path(settings.model.model).absolute().name),
    )
    return Choices(chosen, tuple(_notices(settings, chosen, on_gpu)))


def prompt_limit(settings: Settings, model_limit: int) -> int:
    """The longest prompt that leaves room for a whole completion."""
    limit, source = model_limit, "the model's max_position_embeddings"
    if settings.sampler.use_vllm and (asked := settings.sampler.vllm_max_model_len):
        if asked > model_limit:
            raise UserError(f"--vllm_max_model_len {asked} is over the model's {model_limit} positions. Lower it.")
        limit, source = asked, "--vllm_max_model_len"
    room = limit - settings.sampling.max_completion_length
    if room < 1:
        raise UserError(
            f"--max_completion_length {settings.sampling.max_completion_length} leaves no room for a prompt: "
            f"{source} is {limit}. Lower --max_completion_length."
        )
    return min(room, settings.data.max_length or room)


def _notices(asked: Settings, chosen: Settings, on_gpu: bool) -> list[str]:
    """Flags that were given and have no effect."""
    notices = []
    if asked.parallel.sequence_parallel and not chosen.parallel.sequence_parallel:
        notices.append("--sequence_parallel has no effect without --tensor_model_parallel_size over 1.")
    if not chosen.sampler.use_vllm:
        given = [name for name in SamplerSettings.model_fields if name in asked.sampler.model_fields_set]
        notices += [f"--{name} has no effect without --use_vllm true." for name in given if name.startswith("vllm_")]
    elif asked.sampler.vllm_gpu_memory_utilization and not on_gpu:
        notices.append("--vllm_gpu_memory_utilization has no effect on a CPU: the KV cache is sized for the batch.")
    if asked.optimizer.warmup_ratio and asked.optimizer.lr_scheduler_type == "constant":
        notices.append("--warmup_ratio has no effect on a constant schedule: use constant_with_warmup.")
    return notices
