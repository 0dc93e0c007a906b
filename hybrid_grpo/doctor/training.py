"""The checks of the trial run: write its job, train on all ranks through a real run's code, and compare."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import torch

from hybrid_grpo.config.engines import ParallelDims
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.world import World
from hybrid_grpo.doctor.checks import CheckContext, CheckResult
from hybrid_grpo.doctor.comparison import CPU, against_transformers, comparison_bytes, limits_for, read_lines
from hybrid_grpo.doctor.trial import Trial, choose_default, choose_for_recipe
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.config import describe, read_config
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.spec import ModelSpec, parameter_count
from hybrid_grpo.models.tiny import DTYPE, write_description, write_random_weights
from hybrid_grpo.parallel.extensions import TRANSFORMER_ENGINE, extension
from hybrid_grpo.planning.hardware import GIB, node_memory
from hybrid_grpo.reporting.run_folder import LOG
from hybrid_grpo.resharding.model_layouts import same_slices

PROMPT_LENGTHS = (70, 24, 41)  # tokens; none fills whole blocks of the KV cache, and a group shares some blocks
MICRO_BATCH_TOKENS = 128  # one group, so that gradients are accumulated and a pipeline has several micro-batches
FULL_CHECKPOINT_BYTES = 14  # per weight: itself, its master and Adam's two moments
FULL_TRAINING_BYTES = 20  # per weight: those, its gradient and the reference
SMALL_COMPARISON = 2 * GIB  # up to this, transformers runs on the CPU, which shares no fault with a GPU


def check_job(visit: CheckContext) -> Iterator[CheckResult]:
    world, settings, trial = visit.world, visit.settings, Trial(visit.folder)
    if not world.is_main:
        return
    if settings.model:
        choice = choose_for_recipe(settings, world.size, world.local_size)
    else:
        choice = choose_default(settings, world.local_size)
    yield from choice.findings
    spec = write_description(trial.model, choice.config)
    sizes = (choice.flags.get(f"{kind}_parallel_size", 1) for kind in ("tensor_model", "pipeline_model", "context"))
    groups = world.size // ParallelDims(*sizes).replica_ranks + 1  # every replica has work, and one has more
    flags = choice.flags | {"micro_batch_tokens": MICRO_BATCH_TOKENS}
    trial.write_job(spec.hidden, groups, PROMPT_LENGTHS, flags)
    _check_room(trial, spec, world)
    write_random_weights(trial.model, spec)


def check_training(visit: CheckContext) -> Iterator[CheckResult]:
    yield from train_on_all_ranks(visit.world, Trial(visit.folder).read_flags())


def check_comparison(visit: CheckContext) -> Iterator[CheckResult]:
    if (world := visit.world).is_main:
        yield compare(Trial(visit.folder).run, world.device)


def train_on_all_ranks(world: World, flags: Mapping[str, Any]) -> Iterator[CheckResult]:
    from hybrid_grpo.job import prepare
    from hybrid_grpo.trainer import train

    with world.sync_errors():
        job = prepare(Settings.from_flat(dict(flags)), world.size, world.local_size)
    train(world, job)
    if world.is_main:
        on_gpu = world.device.type == "cuda"
        yield describe_run(Path(flags["output_dir"]), world.size, on_gpu)
        if not on_gpu and job.settings.sampler.use_vllm:
            yield CheckResult(
                "on a CPU, vLLM compiles nothing, has no CUDA graphs, and frees no memory in sleep", "note"
            )


def describe_run(run: Path, ranks: int, on_gpu: bool) -> CheckResult:
    """Report which features a run used. The check fails if the run copied weights that it could have shared."""
    settings, log = ResolvedSettings.from_flat(json.loads((run / "args.json").read_text())), read_lines(run / LOG)
    model, sampler, mesh = settings.model, settings.sampler, ParallelDims.given(settings.parallel)
    spec = describe(read_config(Path(model.model)))
    lora = Lora.of(model, spec)
    adapters = parameter_count(lora) * getattr(torch, model.torch_dtype).itemsize if lora else 0
    copies = max(line["sync/bytes"] for line in log) > ranks * adapters
    uses = {
        f"vLLM at TP {sampler.replica_ranks}" if sampler.use_vllm else "transformers' sampler": True,
        "weights copied to the sampler" if copies else "shared weights": True,
        "compilation and CUDA graphs": on_gpu and sampler.use_vllm and not sampler.vllm_enforce_eager,
        f"sleep level {settings.memory.sleep_level}": settings.memory.sleep_level,
        "the model offloaded": settings.memory.offload_model,
        "the optimizer offloaded": settings.memory.offload_optimizer,
    }
    layout = mesh.in_words(ranks, " with SP" if settings.parallel.sequence_parallel else "")
    what = f"{len(log)} steps of {'LoRA' if lora else 'full tuning'} in {model.torch_dtype} on {layout}"
    can_share = same_slices(mesh.tp, mesh.pp, sampler.replica_ranks, spec.experts, mesh.ep)
    verdict: Any = "FAILED" if copies and can_share else "ok"
    return CheckResult(f"{what}; {', '.join(name for name, is_used in uses.items() if is_used)}", verdict)


def compare(run: Path, rank_device: torch.device) -> CheckResult:
    args = json.loads((run / "args.json").read_text())
    size = comparison_bytes(describe(read_config(Path(args["model"]))), args["tuner_type"])
    device = _comparison_device(size, rank_device)
    if size > SMALL_COMPARISON:  # the other ranks are idle
        torch.set_num_threads(len(os.sched_getaffinity(0)))
    subject = f"against transformers in float32 on the {'CPU' if device == CPU else 'GPU'}"
    return CheckResult.of_errors(subject, against_transformers(run, device), limits_for(run))


def _comparison_device(size: int, rank_device: torch.device) -> torch.device:
    if size > SMALL_COMPARISON and rank_device.type == "cuda" and size <= torch.cuda.mem_get_info(rank_device)[0]:
        return rank_device
    _require_ram(size, "The comparison with transformers")
    return CPU


def _check_room(trial: Trial, spec: ModelSpec, world: World) -> None:
    """Raise UserError if the trial would fill the disk or the RAM. GPU memory is planned as in any run."""
    flags, weights = trial.read_flags(), parameter_count(spec)
    is_full = flags["tuner_type"] == "full"
    checkpoints = flags["max_steps"] // flags["save_steps"] if is_full else 0
    size, free = weights * (DTYPE.itemsize + checkpoints * FULL_CHECKPOINT_BYTES), shutil.disk_usage(trial.folder).free
    if size > free:
        raise UserError(
            f"The trial run writes {size / GIB:,.0f} GiB, and {trial.folder.parent} has {free / GIB:,.0f} GiB free. "
            "Give an --output_dir on a larger disk."
        )
    _comparison_device(comparison_bytes(spec, flags["tuner_type"]), world.device)
    if world.device == CPU:
        copies = world.local_size / (flags["tensor_model_parallel_size"] * flags["pipeline_model_parallel_size"])
        per_weight = FULL_TRAINING_BYTES if is_full else getattr(torch, flags["torch_dtype"]).itemsize
        _require_ram(int(copies * weights * per_weight), "Training on the CPU")


def _require_ram(size: int, purpose: str) -> None:
    if size > (free := min(psutil.virtual_memory().available, node_memory())):
        raise UserError(
            f"{purpose} needs {size / GIB:,.0f} GiB of RAM for this shape, and {free / GIB:,.0f} GiB are free. "
            "Run doctor on the nodes that will train, with all of their memory (under SLURM, --mem 0)."
        )


def check_transformer_engine(visit: CheckContext) -> Iterator[CheckResult]:
    world = visit.world
    if not all(world.gather(extension(TRANSFORMER_ENGINE).is_active)):
        yield CheckResult("Transformer Engine is not active", "skipped")
        return
    if visit.settings.model:
        yield CheckResult("the trial run has used the recipe's --transformer_impl", "skipped")
        return

    from hybrid_grpo.doctor.comparison import against_run, limits_for
    from hybrid_grpo.doctor.trial import Trial

    trial, run = Trial(visit.folder), visit.folder / TRANSFORMER_ENGINE
    flags, local_run = trial.full_tuning_flags(), trial.run
    if trial.read_flags()["tuner_type"] != "full":  # LoRA would run none of its linears
        local_run = visit.folder / "local"
        yield from train_on_all_ranks(world, flags | {"output_dir": str(local_run)})
    yield from train_on_all_ranks(world, flags | {"transformer_impl": TRANSFORMER_ENGINE, "output_dir": str(run)})
    if world.is_main:
        yield compare(run, world.device)
        yield CheckResult.of_errors("against the local layers", against_run(run, local_run), limits_for(run))
