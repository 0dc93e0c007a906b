"""All that can be read and checked before any weights load, so that a mistake costs seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from math import ceil
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.algorithm.batching import total_steps
from hybrid_grpo.algorithm.choices import choose_algorithm
from hybrid_grpo.checkpoint.continuity import Changes, changes_since, claim_folder, describe_start, kept_flags
from hybrid_grpo.checkpoint.record import RunRecord
from hybrid_grpo.checkpoint.resume import Start, find_start
from hybrid_grpo.config.algorithm import SamplingSettings
from hybrid_grpo.config.evaluation import EvaluationSettings
from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.config.rules import choose_evaluation, unbuilt_flags
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.data.digests import digests
from hybrid_grpo.data.prompts import PromptMaker
from hybrid_grpo.data.sources import Table
from hybrid_grpo.data.splits import load_splits
from hybrid_grpo.models.adapters import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning.cluster import Cluster
from hybrid_grpo.planning.defaults import prompt_limit, with_defaults
from hybrid_grpo.planning.planner import plan_run
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.reporting.summary import describe_ranks, describe_run, summary
from hybrid_grpo.reporting.trackers import check_installed
from hybrid_grpo.resharding.adapter_files import AdapterFolder
from hybrid_grpo.resharding.origins import Origins, StoredModel, reference_source
from hybrid_grpo.rewards.reward import RewardContext
from hybrid_grpo.rewards.scorer import Scorer
from hybrid_grpo.rollout.sampler import SamplingOptions
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.node import started_by_launcher
from hybrid_grpo.runtime.records import Prompt
from hybrid_grpo.runtime.world import gpu_count


@dataclass(frozen=True)
class InMemory:
    """What a Python caller has loaded already."""

    train: Table | None = None
    validation: Table | None = None
    tokenizer: PreTrainedTokenizerBase | None = None  # in place of the model's own


@dataclass(frozen=True)
class Validation:
    """The rows of an evaluation, and how they are sampled and judged."""

    prompts: tuple[Prompt, ...]
    settings: EvaluationSettings  # with everything chosen
    sampling: SamplingOptions
    seed: int
    at_once: int  # completions that a sampler is given at a time
    tokenizer: PreTrainedTokenizerBase


@dataclass(frozen=True)
class CheckedJob:
    """All that a dry run finds out."""

    settings: Settings  # with everything chosen
    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    prompts: tuple[Prompt, ...]
    validation: Validation | None
    sampling: SamplingOptions
    steps: int
    folder: RunFolder
    reference: ModelSource | None  # --ref_model
    start: Start
    record: RunRecord  # for its checkpoints, with the progress that it starts from
    changes: Changes  # since the checkpoint that it starts from
    summary: str

    @property
    def every_prompt(self) -> tuple[Prompt, ...]:
        return self.prompts + (self.validation.prompts if self.validation else ())

    @property
    def columns(self) -> set[str]:
        return columns_of(self.every_prompt)


@dataclass(frozen=True)
class Job(CheckedJob):
    """Picklable: a launcher prepares it once for all its ranks."""

    origins: Origins

    def claim_folder(self) -> None:
        claim_folder(self.folder, self.start, self.record.args, self.changes)


def prepare(asked: Settings, world_size: int, local_ranks: int, given: InMemory | None = None) -> Job:
    if unbuilt := unbuilt_flags(asked):
        raise UserError(f"This version can't train with {' or '.join(unbuilt)}. Leave that out.")
    check_gpus(local_ranks)
    job = check(asked, world_size, local_ranks, given or InMemory(), dry_run=False)
    architecture, checkpoint = job.source.architecture, job.start.checkpoint
    origins = Origins(
        StoredModel.open(job.source),
        StoredModel.open(job.reference) if job.reference else None,
        checkpoint.open(architecture, Lora.of(job.settings.model, architecture)) if checkpoint else None,
    )
    job.folder.create()
    return Job(**vars(job), origins=origins)


def check(asked: Settings, world_size: int, local_ranks: int, given: InMemory, *, dry_run: bool) -> CheckedJob:
    """Fetches no weights, and writes nothing."""
    cluster = Cluster.of(asked.hardware, world_size, local_ranks, dry_run=dry_run)
    check_installed(asked.output)
    source = _open_model(asked)
    output_dir = asked.output.output_dir or str(Path("output") / Path(asked.model.model).absolute().name)
    folder = RunFolder(Path(output_dir).expanduser())
    start = find_start(asked.checkpoints.resume_from_checkpoint, folder)
    kept = kept_flags(start, asked.flat(), asdict(cluster))
    settings, notices = _with_defaults(asked.changed(**kept, output_dir=output_dir), source, cluster, given)
    reference = _open_reference(settings, source, notices)
    earlier = start.checkpoint.record if start.checkpoint else None
    started = earlier.started if earlier else datetime.now().isoformat(timespec="seconds")

    tokenizer = source.load_tokenizer() if given.tokenizer is None else given.tokenizer
    options = sampling_options(settings.sampling, source.stop_ids(tokenizer))
    positions = source.config.max_position_embeddings
    limit = prompt_limit(positions, settings.sampler, options.max_tokens, settings.data.max_length)
    maker = PromptMaker(settings.data, tokenizer, limit, datetime.fromisoformat(started))
    data = load_splits(maker, settings.data, settings.evaluation, given.train, given.validation)
    every_prompt = data.train + data.validation
    check_token_ids(every_prompt, source)
    notices += [*data.notices, *check_rewards(settings.rewards, settings.flat(), every_prompt, dry_run=dry_run)]

    steps = total_steps(settings.batch, cluster.ranks, len(data.train))
    plan = plan_run(settings, source.architecture, cluster, max(len(prompt.ids) for prompt in every_prompt))
    settings = plan.settings.changed(max_length=limit, max_steps=steps)
    validation = _validation(settings, data.validation, options, tokenizer, cluster)
    progress = earlier.progress if earlier else {}
    record = RunRecord(
        asked.flat(), settings.flat(), plan.flags, asdict(cluster), digests(every_prompt), started, progress
    )
    changes = changes_since(start, record)
    lines = [
        *describe_ranks(settings, source.architecture, cluster.ranks, cluster.on_gpu),
        *plan.lines,
        *describe_run(asked.changed(**kept).batch, settings, cluster.ranks, len(data.train), len(data.validation)),
        *describe_start(start, changes, steps),
    ]
    text = summary(lines, [*start.notices, *notices, *plan.notices])
    return CheckedJob(
        settings,
        source,
        tokenizer,
        data.train,
        validation,
        options,
        steps,
        folder,
        reference,
        start,
        record,
        changes,
        text,
    )


def check_gpus(local_ranks: int) -> None:
    """Ranks that a launcher started may each see only their own GPU, and are checked when they meet."""
    if 0 < (gpus := gpu_count()) < local_ranks and not started_by_launcher():
        raise UserError(
            f"This node would run {local_ranks} processes on {gpus} visible GPUs. "
            f"Set NPROC_PER_NODE to {gpus}, or widen CUDA_VISIBLE_DEVICES."
        )


def check_token_ids(prompts: Sequence[Prompt], source: ModelSource) -> None:
    vocab = source.architecture.dims.vocab
    if prompt := next((prompt for prompt in prompts if max(prompt.ids) >= vocab), None):
        raise UserError(
            f"--model: the tokenizer gives id {max(prompt.ids)} for {prompt.where}, but the "
            f"model has {vocab} embeddings. Use the model's own tokenizer, or resize its embeddings."
        )


def check_rewards(
    settings: RewardSettings, flags: Mapping[str, Any], prompts: Sequence[Prompt], *, dry_run: bool
) -> list[str]:
    """Returns notices only to a dry run: otherwise each rank loads the rewards again, and they are shown then."""
    if gpu_count() and settings.external_plugins and not dry_run:  # a plugin may load a model, and take a GPU here
        return []
    with Scorer(settings, RewardContext(flags, columns_of(prompts))) as scorer:
        notices = scorer.check(prompts)
    return notices if dry_run else []


def columns_of(prompts: Sequence[Prompt]) -> set[str]:
    return {name for prompt in prompts for name in prompt.columns}


def sampling_options(settings: SamplingSettings, stop_ids: tuple[int, ...]) -> SamplingOptions:
    return SamplingOptions(
        max_tokens=settings.max_completion_length,
        temperature=settings.temperature,
        top_p=settings.top_p,
        top_k=max(settings.top_k, 0),
        stop_ids=stop_ids,
    )


def _open_model(settings: Settings) -> ModelSource:
    name = settings.model.model
    if AdapterFolder.at(Path(name).expanduser()):
        raise UserError(
            f"--model {name} is a LoRA adapter. Carry its run on with --resume_from_checkpoint, "
            "or make a model of it with `hybrid-grpo convert --merge_lora true`."
        )
    source = ModelSource.open(name)
    Lora.of(settings.model, source.architecture)  # refuses a wrong --target_modules
    return source


def _open_reference(settings: Settings, source: ModelSource, notices: list[str]) -> ModelSource | None:
    if settings.model.ref_model and not settings.loss.beta:
        notices.append("--ref_model has no effect with --beta 0.")
    return (
        reference_source(settings.model.ref_model, source) if settings.model.ref_model and settings.loss.beta else None
    )


def _with_defaults(
    asked: Settings, source: ModelSource, cluster: Cluster, given: InMemory
) -> tuple[Settings, list[str]]:
    """All that can be chosen without the data, and the notices so far."""
    rewards = asked.rewards
    algorithm, algorithm_notices = choose_algorithm(asked, cluster.ranks)
    settings = asked.changed(
        **algorithm,
        **rewards.chosen(asked.sampling.max_completion_length),
        reward_weights=rewards.reward_weights or [1.0] * len(rewards.names),
        use_vllm=asked.compatibility.use_vllm(asked.sampler.use_vllm),
    )
    choices = with_defaults(settings, source.architecture.dims, cluster)
    settings, evaluation_notices = choose_evaluation(choices.settings, has_rows=given.validation is not None)
    unbuilt = [f"This version can't train with {flag}: a real run refuses it." for flag in unbuilt_flags(asked)]
    return settings, [*unbuilt, *algorithm_notices, *choices.notices, *evaluation_notices, *asked.compatibility.notices]


def _validation(
    settings: Settings,
    prompts: tuple[Prompt, ...],
    options: SamplingOptions,
    tokenizer: PreTrainedTokenizerBase,
    cluster: Cluster,
) -> Validation | None:
    if not prompts:
        return None
    in_training = ceil((settings.batch.global_batch_size or 1) / cluster.ranks)  # planned to fit
    at_once = settings.evaluation.at_once(bool(settings.sampler.use_vllm), in_training)
    options = replace(options, temperature=settings.evaluation.eval_temperature or 0)
    return Validation(prompts, settings.evaluation, options, settings.batch.seed, at_once, tokenizer)
