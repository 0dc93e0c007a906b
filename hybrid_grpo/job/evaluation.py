"""All that `hybrid-grpo eval` reads and checks before any weights load."""

from dataclasses import dataclass, replace
from math import ceil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.checkpoint.folder import saved_commit
from hybrid_grpo.config.commands import EvalSettings
from hybrid_grpo.config.engines import HardwareSettings
from hybrid_grpo.data.dataset import PromptMaker, load_splits
from hybrid_grpo.data.load import DatasetReader
from hybrid_grpo.distributed.requirements import check_compiler
from hybrid_grpo.errors import UserError
from hybrid_grpo.job.inputs import Validation, check_gpus, check_rewards, check_token_ids, sampling_options
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning.defaults import default_dtype, prompt_limit, sampler_defaults
from hybrid_grpo.planning.hardware import Cluster
from hybrid_grpo.planning.planner import plan_sampler
from hybrid_grpo.planning.rollout_memory import SamplerLoad
from hybrid_grpo.planning.workload import ITEMSIZES
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.reporting.summary import describe_evaluation, describe_sampler, summary
from hybrid_grpo.resharding.initial_weights import StoredModel
from hybrid_grpo.resharding.peft_io import AdapterFolder
from hybrid_grpo.resharding.safetensors_io import WeightFiles
from hybrid_grpo.rollout.multi_turn.scheduler import Episodes

TRANSFORMERS_AT_ONCE = 64


@dataclass(frozen=True)
class EvalJob:
    settings: EvalSettings  # with everything chosen
    source: ModelSource
    files: WeightFiles
    adapter: tuple[Lora, WeightFiles] | None
    validation: Validation
    folder: RunFolder | None
    summary: str


def prepare(asked: EvalSettings, world_size: int, local_ranks: int) -> EvalJob:
    check_gpus(local_ranks)
    cluster = Cluster.of(HardwareSettings.model_validate({}), world_size, local_ranks, dry_run=False)
    source, adapter_folder = _open_model(asked)
    adapter = adapter_folder.open(source.architecture) if adapter_folder else None
    settings, notices = _with_defaults(asked, source, cluster)
    if cluster.on_gpu and settings.sampler.use_vllm:
        check_compiler()
    tokenizer = _tokenizer(source, adapter_folder, settings.rewards.trust_remote_code)
    validation, data_notices = _validation(settings, source, tokenizer)
    check_rewards(settings.rewards, settings.flat(), validation.prompts, dry_run=False)
    settings = _planned(settings, source, cluster, validation, has_lora=adapter is not None)
    files = StoredModel.open(source).files
    folder = RunFolder(Path(settings.output_dir).expanduser()) if settings.output_dir else None
    if folder:
        folder.create()
    lines = [
        ("model", f"{source.name}, {settings.torch_dtype}"),
        *([("adapter", str(adapter_folder.path))] if adapter_folder else []),
        describe_sampler(settings.sampler, world_size),
        *settings.episodes.described(settings.sampling.max_completion_length),
        ("eval", describe_evaluation(settings.evaluation, len(validation.prompts))),
    ]
    return EvalJob(settings, source, files, adapter, validation, folder, summary(lines, notices + data_notices))


def _open_model(settings: EvalSettings) -> tuple[ModelSource, AdapterFolder | None]:
    adapter = AdapterFolder.at(Path(settings.model).expanduser())
    if settings.adapters is None:
        return _base_of(adapter) if adapter else ModelSource.open(settings.model), adapter
    if adapter:
        raise UserError(f"--model {settings.model} is an adapter itself. Give its base model, or leave out --adapters.")
    if not (adapter := AdapterFolder.at(Path(settings.adapters).expanduser())):
        raise UserError(f"--adapters {settings.adapters} has no adapter_config.json. Give a LoRA checkpoint's folder.")
    return ModelSource.open(settings.model, saved_commit(adapter.path, settings.model)), adapter


def _base_of(adapter: AdapterFolder) -> ModelSource:
    try:
        return ModelSource.open(adapter.base_model, saved_commit(adapter.path, adapter.base_model))
    except UserError as error:
        raise UserError(
            f"{error}\nThe adapter names that model. For another: --model M --adapters {adapter.path}."
        ) from error


def _tokenizer(source: ModelSource, adapter: AdapterFolder | None, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    """An adapter's own is the one that it was trained with."""
    if adapter and any(adapter.path.glob("tokenizer*")):
        source = replace(source, folder=adapter.path)
    return source.load_tokenizer(trust_remote_code)


def _with_defaults(asked: EvalSettings, source: ModelSource, cluster: Cluster) -> tuple[EvalSettings, list[str]]:
    if asked.sampler.vllm_mode == "server":
        raise UserError("This version can't evaluate with --vllm_mode server. Leave that out.")
    data, evaluation, notices = asked.data, asked.evaluation, asked.compatibility.notices
    if evaluation.val_dataset:
        if data.dataset or evaluation.split_dataset_ratio:
            notices.append("--dataset and --split_dataset_ratio have no effect with --val_dataset.")
        data = data.model_copy(update={"dataset": ()})
    elif not (data.dataset and evaluation.split_dataset_ratio):
        raise UserError("--val_dataset is required, or --dataset with the --split_dataset_ratio that a run held out.")
    chosen = evaluation.chosen(asked.sampling.num_generations, asked.sampling.temperature, asked.rewards.names)
    held_out = 0 if evaluation.val_dataset else evaluation.split_dataset_ratio
    evaluation = evaluation.model_copy(update=chosen | {"split_dataset_ratio": held_out})
    engine = asked.sampler.model_copy(update={"use_vllm": asked.compatibility.use_vllm(asked.sampler.use_vllm)})
    sampler = sampler_defaults(engine, chosen["eval_temperature"], source.architecture.dims, cluster)
    notices += [*sampler.notices, *evaluation.check_sampler(bool(sampler.settings.use_vllm))]
    dtype = default_dtype(asked.torch_dtype, cluster)
    length = asked.episodes.chosen(asked.sampling, asked.sampler, source.config.max_position_embeddings)
    episodes = asked.episodes.model_copy(update=length)
    written = episodes.written_length(asked.sampling.max_completion_length)
    rewards = asked.rewards.model_copy(update=asked.rewards.chosen(written))
    changes = {"data": data, "evaluation": evaluation, "sampler": sampler.settings, "torch_dtype": dtype}
    return asked.model_copy(update=changes | {"episodes": episodes, "rewards": rewards}), notices + episodes.notices


def _validation(
    settings: EvalSettings, source: ModelSource, tokenizer: PreTrainedTokenizerBase
) -> tuple[Validation, list[str]]:
    evaluation, positions = settings.evaluation, source.config.max_position_embeddings
    options = sampling_options(settings.sampling, source.stop_ids(tokenizer))
    options = replace(options, temperature=evaluation.eval_temperature or 0)
    completion, flag = settings.episodes.length(options.max_tokens), settings.episodes.length_flag
    limit = prompt_limit(positions, settings.sampler, completion, settings.data.max_length, flag)
    maker, reader = PromptMaker(settings.data, tokenizer, limit), DatasetReader(settings.data)
    data = load_splits(maker, reader, evaluation)
    episodes = Episodes.of(settings.episodes, options.max_tokens, maker.template, tokenizer, source)
    check_token_ids(data.validation, source)
    at_once = evaluation.at_once(bool(settings.sampler.use_vllm), TRANSFORMERS_AT_ONCE)
    validation = Validation(data.validation, evaluation, options, settings.sampling.seed, at_once, tokenizer, episodes)
    return validation, [*reader.finish(), *data.notices]


def _planned(
    settings: EvalSettings, source: ModelSource, cluster: Cluster, validation: Validation, has_lora: bool
) -> EvalSettings:
    generations = validation.settings.num_generations_eval or 1
    load = SamplerLoad(
        settings.sampler,
        source.architecture.dims,
        cluster,
        ITEMSIZES[str(settings.torch_dtype)],
        prompt_tokens=int(validation.prompts.lengths.max()),
        completion_tokens=settings.episodes.length(validation.sampling.max_tokens),
        groups=min(len(validation.prompts), ceil(validation.at_once / generations) * cluster.ranks),
        group_size=generations,
        has_lora=has_lora,
    )
    rewards, positions = settings.rewards, source.config.max_position_embeddings
    sampler = plan_sampler(load, source.architecture, rewards.reward_model, rewards.trust_remote_code, positions)
    return settings.model_copy(update={"sampler": sampler})
