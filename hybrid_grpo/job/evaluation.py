"""Prepares a job of `hybrid-grpo eval`: opens its models and adapters, resolves its settings, and loads the sampler."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from hybrid_grpo.checkpoint.folder import saved_commit
from hybrid_grpo.checkpoint.write import read_metadata
from hybrid_grpo.config.commands import EvalSettings
from hybrid_grpo.config.engines import HardwareSettings
from hybrid_grpo.config.resolved import ResolvedEvalSettings
from hybrid_grpo.distributed.node import started_by_launcher
from hybrid_grpo.distributed.requirements import check_compiler
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError, collect_notices
from hybrid_grpo.job.inputs import InMemory, Inputs, Validation, check_gpus, check_rewards, load_inputs
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning.hardware import Cluster
from hybrid_grpo.planning.resolve import TRANSFORMERS_EVAL_BATCH, resolve_eval
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.reporting.summary import describe_evaluation, describe_sampler, summary
from hybrid_grpo.resharding.initial_weights import StoredModel
from hybrid_grpo.resharding.peft_io import AdapterFolder
from hybrid_grpo.resharding.safetensors_io import WeightFiles
from hybrid_grpo.rollout.base import LocalSampler, adopt_engine_stream, start_sampler


@dataclass(frozen=True)
class EvalModel:
    """The weights of one model to evaluate."""

    name: str  # as the user gave it
    files: WeightFiles
    factors: WeightFiles | None  # of its adapter


@dataclass(frozen=True)
class EvalJob:
    """An evaluation that is ready to run, of models that one sampler can hold in turn."""

    settings: ResolvedEvalSettings
    source: ModelSource
    lora: Lora | None
    models: Sequence[EvalModel]
    validation: Validation
    folder: RunFolder | None
    summary: str


@dataclass(frozen=True)
class _Opened:
    """A model or an adapter on its base, whose weights may not be downloaded yet."""

    name: str
    source: ModelSource
    tokenizer_source: ModelSource
    lora: Lora | None
    factors: WeightFiles | None

    @classmethod
    def of(cls, settings: EvalSettings) -> "_Opened":
        source, adapter = _open_model(settings)
        source = source.quantized(settings.quant_method)
        # An adapter's folder has the tokenizer that it was trained with, or none.
        tokenizer_source = (
            replace(source, folder=adapter.path) if adapter and any(adapter.path.glob("tokenizer*")) else source
        )
        lora, factors = adapter.open(source.spec) if adapter else (None, None)
        return cls(settings.adapters or settings.model, source, tokenizer_source, lora, factors)

    @cached_property
    def metadata(self) -> dict[str, bytes]:
        """The config and the tokenizer, which every checkpoint of a run has byte for byte."""
        return read_metadata(self.source.folder) | read_metadata(self.tokenizer_source.folder)


def prepare(
    asked: EvalSettings,
    world_size: int,
    local_ranks: int,
    given: InMemory | None = None,
    further: Sequence[EvalSettings] = (),
) -> EvalJob:
    """Resolve the settings, check the data and the rewards, and download the weights.

    `further` are the same settings with other models. The job takes these too, up to one that needs another sampler.
    """
    check_gpus(local_ranks)
    cluster = Cluster.of(HardwareSettings.model_validate({}), world_size, local_ranks, dry_run=False)
    opened = _sharing_a_sampler([_Opened.of(settings) for settings in (asked, *further)])
    source, lora = opened[0].source, next((each.lora for each in opened if each.lora), None)
    own = given or InMemory()

    def load_data(settings: EvalSettings) -> Inputs:
        if cluster.on_gpu and settings.sampler.use_vllm:
            check_compiler()
        tokenizer = own.tokenizer
        if tokenizer is None:
            tokenizer = opened[0].tokenizer_source.load_tokenizer(settings.rewards.trust_remote_code)
        inputs = load_inputs(settings, source, replace(own, tokenizer=tokenizer))
        check_rewards(settings, inputs.every_prompt, own.rewards, dry_run=False)
        return inputs

    with collect_notices() as notices:
        has_rows = own.train is not None or own.validation is not None
        settings, inputs = resolve_eval(asked, source, cluster, load_data, has_rows=has_rows)
    validation = inputs.validation(settings, settings.sampling.seed, TRANSFORMERS_EVAL_BATCH)
    sources = {each.source.folder: each.source for each in opened}
    files = {path: StoredModel.open(each).files for path, each in sources.items()}
    models = [EvalModel(each.name, files[each.source.folder], each.factors) for each in opened]
    folder = RunFolder(Path(settings.output_dir).expanduser()) if settings.output_dir else None
    if folder:
        folder.create()
    lines = [
        *(("model", f"{each.name}, {settings.torch_dtype}") for each in sources.values()),
        *(("adapter", each.name) for each in opened if each.lora),
        describe_sampler(settings.sampler, world_size),
        *settings.episodes.described(settings.sampling.max_completion_length),
        ("eval", describe_evaluation(settings.evaluation, inputs.validation_rows)),
    ]
    return EvalJob(settings, source, lora, models, validation, folder, summary(lines, notices))


def load_sampler(world: World, job: EvalJob) -> LocalSampler:
    """Start a sampler, with the weights of the job's first model. All ranks call this together."""
    settings, dtype = job.settings.sampler, getattr(torch, job.settings.torch_dtype)
    adopt_engine_stream(settings, world.device)
    sampler = start_sampler(job.source, dtype, world, settings, lora=job.lora)
    load_weights(world, job, sampler, 0)
    return sampler


def load_weights(world: World, job: EvalJob, sampler: LocalSampler, index: int) -> None:
    """Give the sampler the weights of this model of the job, after those of the model before it."""
    model, bucket_bytes = job.models[index], job.settings.sampler.bucket_bytes
    if index == 0 or model.files is not job.models[index - 1].files:  # adapters on one base load it once
        model.files.load_into(sampler.weights, world, bucket_bytes)
    if sampler.adapters and model.factors:
        model.factors.load_into(sampler.adapters, world, bucket_bytes)
    elif sampler.adapters:
        for factor in sampler.adapters.tensors.values():
            factor.detach().zero_()
    sampler.weights_changed(0)


def _sharing_a_sampler(opened: Sequence[_Opened]) -> Sequence[_Opened]:
    """Return the first models, as long as they have one config, one tokenizer, and adapters of one shape or none."""
    lora = opened[0].lora
    for index, each in enumerate(opened[1:], start=1):
        lora = lora or each.lora
        if each.metadata == opened[0].metadata and each.lora in (None, lora):
            continue
        if started_by_launcher():
            raise UserError(
                f"{each.name} has another config, tokenizer or adapter shape than the models before it. It needs a new "
                "sampler, which a rank of torchrun or srun can't start. Evaluate it in a command of its own."
            )
        return opened[:index]
    return opened


def _open_model(settings: EvalSettings) -> tuple[ModelSource, AdapterFolder | None]:
    adapter = AdapterFolder.at(Path(settings.model).expanduser())
    if settings.adapters is None:
        return _open_base_model(adapter) if adapter else ModelSource.open(settings.model), adapter
    if adapter:
        raise UserError(f"--model {settings.model} is an adapter itself. Give its base model, or leave out --adapters.")
    if not (adapter := AdapterFolder.at(Path(settings.adapters).expanduser())):
        raise UserError(f"--adapters {settings.adapters} has no adapter_config.json. Give a LoRA checkpoint's folder.")
    return ModelSource.open(settings.model, saved_commit(adapter.path, settings.model)), adapter


def _open_base_model(adapter: AdapterFolder) -> ModelSource:
    try:
        return ModelSource.open(adapter.base_model, saved_commit(adapter.path, adapter.base_model))
    except UserError as error:
        raise UserError(
            f"{error}\nThe adapter names that model. For another: --model M --adapters {adapter.path}."
        ) from error
