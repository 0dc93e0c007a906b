"""Prepares a job of `hybrid-grpo eval`: opens its model and adapter, and resolves its settings."""

from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.checkpoint.folder import saved_commit
from hybrid_grpo.config.commands import EvalSettings
from hybrid_grpo.config.engines import HardwareSettings
from hybrid_grpo.config.resolved import ResolvedEvalSettings
from hybrid_grpo.distributed.requirements import check_compiler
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


@dataclass(frozen=True)
class EvalJob:
    """An evaluation that is ready to run."""

    settings: ResolvedEvalSettings
    source: ModelSource
    files: WeightFiles
    adapter: tuple[Lora, WeightFiles] | None
    validation: Validation
    folder: RunFolder | None
    summary: str


def prepare(asked: EvalSettings, world_size: int, local_ranks: int) -> EvalJob:
    """Resolve the settings, check the data and the rewards, and download the weights."""
    check_gpus(local_ranks)
    cluster = Cluster.of(HardwareSettings.model_validate({}), world_size, local_ranks, dry_run=False)
    source, adapter_folder = _open_model(asked)
    adapter = adapter_folder.open(source.spec) if adapter_folder else None

    def load_data(settings: EvalSettings) -> Inputs:
        if cluster.on_gpu and settings.sampler.use_vllm:
            check_compiler()
        given = InMemory(tokenizer=_load_tokenizer(source, adapter_folder, settings.rewards.trust_remote_code))
        inputs = load_inputs(settings, source, given)
        check_rewards(settings, inputs.every_prompt, given.rewards, dry_run=False)
        return inputs

    with collect_notices() as notices:
        settings, inputs = resolve_eval(asked, source, cluster, load_data, has_lora=adapter is not None)
    validation = inputs.validation(settings, settings.sampling.seed, TRANSFORMERS_EVAL_BATCH)
    files = StoredModel.open(source).files
    folder = RunFolder(Path(settings.output_dir).expanduser()) if settings.output_dir else None
    if folder:
        folder.create()
    lines = [("model", f"{source.name}, {settings.torch_dtype}")]
    if adapter_folder:
        lines.append(("adapter", str(adapter_folder.path)))
    lines += [
        describe_sampler(settings.sampler, world_size),
        *settings.episodes.described(settings.sampling.max_completion_length),
        ("eval", describe_evaluation(settings.evaluation, inputs.validation_rows)),
    ]
    return EvalJob(settings, source, files, adapter, validation, folder, summary(lines, notices))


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


def _load_tokenizer(
    source: ModelSource, adapter: AdapterFolder | None, trust_remote_code: bool
) -> PreTrainedTokenizerBase:
    """Load the tokenizer that an adapter was trained with, if its folder has one, or else the model's."""
    if adapter and any(adapter.path.glob("tokenizer*")):
        source = replace(source, folder=adapter.path)
    return source.load_tokenizer(trust_remote_code)
