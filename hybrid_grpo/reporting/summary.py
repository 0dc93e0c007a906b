"""The start-up summary: what will run, and what was chosen for the user."""

from collections.abc import Sequence
from math import prod

from hybrid_grpo.algorithm.batching import prompts_per_step, requested_batch_size
from hybrid_grpo.config.algorithm import BatchSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.architecture import Architecture


def summary(
    asked: BatchSettings,
    settings: Settings,
    architecture: Architecture,
    processes: int,
    gpus: int,
    prompts: int,
    notices: Sequence[str],
) -> str:
    parameters = sum(prod(tensor.shape) for tensor in architecture.tensors)
    tp, pp = settings.parallel.tensor_model_parallel_size or 1, settings.parallel.pipeline_model_parallel_size or 1
    split = " with sequence parallelism" if settings.parallel.sequence_parallel else ""
    sampler_tp = settings.sampler.vllm_tensor_parallel_size or 1
    engine = f"vLLM at TP {sampler_tp}" if settings.sampler.use_vllm else "transformers"
    optimizer = settings.optimizer
    lines = [
        ("model", f"{settings.model.model}, {parameters:,} parameters, {settings.model.torch_dtype}, full fine-tuning"),
        ("ranks", f"{processes}, on " + (f"GPUs ({gpus} visible on this node)" if gpus else "the CPU")),
        ("trainer", f"Megatron-Core at TP {tp}{split} x PP {pp} x DP {processes // (tp * pp)}"),
        ("sampler", f"{processes // sampler_tp} x {engine}"),
        ("batch", _batch_arithmetic(asked, processes)),
        ("steps", f"{settings.batch.max_steps:,} over {prompts:,} prompts"),
        ("rate", f"{optimizer.learning_rate:g}, {optimizer.lr_scheduler_type}"),
        ("output", str(settings.output.output_dir)),
        *(("notice", notice) for notice in notices),
    ]
    return "\n".join(f"{label:8} {text}" for label, text in lines)


def _batch_arithmetic(asked: BatchSettings, processes: int) -> str:
    requested, prompts = requested_batch_size(asked, processes), prompts_per_step(asked, processes)
    text = f"{requested} completions a step"
    if asked.global_batch_size is None:
        factors = f"{asked.per_device_train_batch_size} per device x {asked.gradient_accumulation_steps} accumulated"
        text = f"{factors} x {processes} processes = {text}"
    if requested % asked.num_generations:
        text += f", rounded up to {prompts * asked.num_generations}"
    return f"{text}: {prompts} prompts x {asked.num_generations}"
