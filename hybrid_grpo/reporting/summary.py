"""The start-up summary: what will run, and which values were chosen automatically."""

from collections.abc import Iterable

from hybrid_grpo.algorithm.validate import describe_algorithm
from hybrid_grpo.config.algorithm import BatchSettings, EvaluationSettings
from hybrid_grpo.config.engines import ParallelDims, SamplerSettings
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.errors import printable
from hybrid_grpo.models.spec import ModelSpec, parameter_count
from hybrid_grpo.reporting.run_folder import RANK_LOGS

type Line = tuple[str, str]  # a label and its text


def summary(lines: Iterable[Line], notices: Iterable[str]) -> str:
    """Format the labelled lines, followed by the notices."""
    labelled = [*lines, *(("notice", notice) for notice in notices)]
    return printable("\n".join(f"{label:8} {text}" for label, text in labelled))


def describe_ranks(settings: ResolvedSettings, spec: ModelSpec, ranks: int, on_gpu: bool) -> list[Line]:
    """Return the lines about the model, the trainer's layout and the sampler."""
    model, parallel = settings.model, settings.parallel
    parameters = parameter_count(spec)
    tuning = f"LoRA of rank {model.lora_rank}" if model.tuner_type == "lora" else "full fine-tuning"
    stored = " with the projections in FP8" if spec.quantization else ""
    split = " with sequence parallelism" if parallel.sequence_parallel else ""
    return [
        ("model", f"{model.model}, {parameters:,} parameters, {model.torch_dtype}{stored}, {tuning}"),
        ("ranks", f"{ranks}, on {'GPUs' if on_gpu else 'the CPU'}"),
        ("trainer", f"Megatron-Core at {ParallelDims.given(parallel).in_words(ranks, split)}"),
        _server(settings) if settings.sampler.uses_server else describe_sampler(settings.sampler, ranks),
    ]


def describe_sampler(settings: SamplerSettings, ranks: int) -> Line:
    tp = settings.tp_size
    return "sampler", f"{ranks // tp} x " + (f"vLLM at TP {tp}" if settings.use_vllm else "transformers")


def describe_run(asked: BatchSettings, settings: ResolvedSettings, ranks: int, prompts: int, held: int) -> list[Line]:
    """Return the lines about the batch, the loss, the schedule and the output."""
    optimizer = settings.optimizer
    return [
        *describe_algorithm(asked, settings, ranks),
        *settings.episodes.described(settings.sampling.max_completion_length),
        ("steps", f"{settings.batch.max_steps:,} over {prompts:,} prompts"),
        ("rate", f"{optimizer.learning_rate:g}, {optimizer.lr_scheduler_type}"),
        *([("eval", _evaluation(settings, held))] if held else []),
        ("output", settings.output.output_dir),
        ("logs", f"the libraries' messages, if any, go to {RANK_LOGS}/ in that folder"),
    ]


def describe_evaluation(settings: EvaluationSettings, rows: int) -> str:
    draws = f"at temperature {settings.eval_temperature:g}" if settings.eval_temperature else "greedy"
    passes = f"a pass is {settings.eval_pass_reward or 'the reward'} >= {settings.eval_pass_threshold:g}"
    held = "held-out " if settings.split_dataset_ratio else ""
    return f"{rows:,} {held}rows x {settings.num_generations_eval} {draws}; {passes}"


def _server(settings: ResolvedSettings) -> Line:
    sampler, server = settings.sampler, settings.server
    if sampler.vllm_device:
        return "sampler", f"its own server on {sampler.vllm_device}, at TP {sampler.tp_size}"
    return "sampler", f"the server at {server.vllm_server_host}:{server.vllm_server_port}"


def _evaluation(settings: ResolvedSettings, rows: int) -> str:
    start = "at the start, " if settings.eval_schedule.eval_on_start else ""
    when = f"{start}every {settings.eval_schedule.eval_steps} steps and at the end"
    return f"{describe_evaluation(settings.evaluation, rows)}; {when}"
