"""Prepares a training job: finds its checkpoint, opens its models, and resolves its settings."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from math import ceil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.checkpoint.format import RunRecord
from hybrid_grpo.checkpoint.load import CheckpointLoader
from hybrid_grpo.checkpoint.resume import (
    Changes,
    ResumePoint,
    changes_since,
    claim_folder,
    describe_start,
    find_resume_point,
    kept_flags,
    with_fingerprints,
)
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.data.store import StoredPrompts
from hybrid_grpo.distributed.requirements import check_compiler
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError, collect_notices, notify
from hybrid_grpo.hub import check_token
from hybrid_grpo.job.inputs import InMemory, Inputs, Validation, check_gpus, check_rewards, load_inputs
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource, Snapshot, is_hub_id
from hybrid_grpo.parallel.extensions import check_extensions
from hybrid_grpo.planning.hardware import Cluster
from hybrid_grpo.planning.resolve import resolve
from hybrid_grpo.records import Prompt, SFTExample
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.reporting.summary import describe_ranks, describe_run, summary
from hybrid_grpo.reporting.trackers import check_installed
from hybrid_grpo.resharding.initial_weights import InitialWeights, StoredModel, reference_source
from hybrid_grpo.resharding.peft_io import AdapterFolder
from hybrid_grpo.resharding.safetensors_io import WeightFiles
from hybrid_grpo.rewards.base import Classifier, RewardContext
from hybrid_grpo.rollout.base import SamplingOptions
from hybrid_grpo.rollout.multi_turn.scheduler import MultiTurnContext


@dataclass(frozen=True)
class CheckedJob:
    """A training job as far as a dry run knows it: everything but the weights."""

    settings: ResolvedSettings
    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    prompts: StoredPrompts[Prompt]
    sft_examples: StoredPrompts[SFTExample]  # for CHORD
    validation: Validation | None
    sampling: SamplingOptions
    episodes: MultiTurnContext | None
    folder: RunFolder
    reference: ModelSource | None  # --ref_model
    ref_adapters: tuple[Lora, WeightFiles] | None
    start: ResumePoint
    record: RunRecord  # saved in each checkpoint; its `progress` is the state to resume from
    changes: Changes  # since the checkpoint that the run resumes
    summary: str

    @property
    def steps(self) -> int:
        return self.settings.batch.max_steps

    @property
    def every_prompt(self) -> StoredPrompts[Prompt]:
        return self.prompts + self.validation.prompts if self.validation else self.prompts

    @property
    def columns(self) -> set[str]:
        return self.every_prompt.columns


@dataclass(frozen=True)
class Job(CheckedJob):
    """A training job that is ready to run. It can be pickled, so one process prepares it for all ranks of a node."""

    initial_weights: InitialWeights
    rewards: RewardContext  # the caller's, plus the hub commits

    def claim_folder(self) -> None:
        claim_folder(self.folder, self.start, self.record.args, self.changes)

    def resumed_after(self, world: World, step: int) -> "Job":
        """Return the job that continues from the checkpoint that was loaded. All ranks call this together.

        That checkpoint is older than the job's if loading found damage.
        """
        if step == self.start.step:
            return self
        with world.sync_errors():
            start = self.start.back_to(step)
            assert start.checkpoint
            record = replace(self.record, progress=start.checkpoint.record.progress)
            weights = replace(self.initial_weights, resumed=_open_checkpoint(self, start))
            changes = changes_since(start, record)
        return replace(self, start=start, record=record, changes=changes, initial_weights=weights)


def _open_checkpoint(job: CheckedJob, start: ResumePoint) -> CheckpointLoader | None:
    spec = job.source.spec
    return CheckpointLoader.open(start, Lora.of(job.settings.model, spec) or spec) if start.checkpoint else None


def prepare(asked: Settings, world_size: int, local_ranks: int, given: InMemory | None = None) -> Job:
    """Check the job, download its weights, and create its output folder."""
    check_gpus(local_ranks)
    given = given or InMemory()
    job = check(asked, world_size, local_ranks, given, dry_run=False)
    spec = job.source.spec
    initial_weights = InitialWeights(
        StoredModel.open(job.source),
        StoredModel.open(job.reference) if job.reference else None,
        _open_checkpoint(job, job.start),
    )
    if name := job.settings.model.adapters:
        initial_weights = replace(initial_weights, adapters=AdapterFolder.named("--adapters", name).open(spec)[1])
    if job.ref_adapters:
        initial_weights = replace(initial_weights, ref_lora=job.ref_adapters[0], ref_adapters=job.ref_adapters[1])
    job = replace(job, record=with_fingerprints(job.record, initial_weights, job.start))
    job.folder.create()
    rewards = replace(given.rewards, hub_commits=job.record.hub_commits)
    return Job(**vars(job), initial_weights=initial_weights, rewards=rewards)


def check(asked: Settings, world_size: int, local_ranks: int, given: InMemory, *, dry_run: bool) -> CheckedJob:
    """Resolve the settings, and check the model, the data and the rewards. Downloads no weights and writes nothing."""
    with collect_notices() as notices:
        cluster = Cluster.of(asked.hardware, world_size, local_ranks, dry_run=dry_run)
        for_other_gpus = dry_run and asked.hardware.gpus is not None
        if cluster.on_gpu and not for_other_gpus:
            check_compiler()
        check_installed(asked.output)
        if dry_run:
            check_token(asked.output)
        check_extensions(asked.parallel.transformer_impl, for_other_gpus=for_other_gpus)

        output_dir = asked.output.output_dir or str(Path("output") / Path(asked.model.model).absolute().name)
        folder = RunFolder(Path(output_dir).expanduser())
        start = find_resume_point(asked.checkpoints.resume_from_checkpoint, folder)
        earlier = start.checkpoint.record if start.checkpoint else None
        started = earlier.started if earlier else datetime.now().isoformat(timespec="seconds")
        kept = kept_flags(start, asked.flat(), asdict(cluster))
        wanted = asked.changed(**kept, output_dir=output_dir)

        source = _open_model(asked, start.hub_commits)
        reference = _open_reference(asked, source, start.hub_commits)
        ref_adapters = _open_ref_adapters(asked, source)
        commits = _hub_commits(asked, source, reference, given.rewards, start.hub_commits)

        def load_data(settings: Settings) -> Inputs:
            digests = earlier.data if earlier else None
            inputs = load_inputs(
                settings, source, given, started=datetime.fromisoformat(started), saved_digests=digests
            )
            check_rewards(settings, inputs.every_prompt, replace(given.rewards, hub_commits=commits), dry_run=dry_run)
            return inputs

        resolution = resolve(
            wanted,
            source,
            cluster,
            load_data,
            has_eval_rows=given.validation is not None,
            has_run="micro_batch_tokens" in kept,  # then the checkpoint's whole plan is kept
            hub_commits=commits,
        )

    settings, plan, inputs = resolution.settings, resolution.plan, resolution.data
    args = settings.flat()
    if source.spec.quantization and cluster.on_gpu and asked.loss.rollout_importance_sampling_mode == "none":
        args["rollout_importance_sampling_mode"] = "none"  # given null, --config args.json would turn it on
    record = RunRecord(
        asked=asked.flat(),
        args=args,
        planned=plan.flags,
        machines=asdict(cluster),
        data=inputs.digests,
        started=started,
        progress=earlier.progress if earlier else {},
        hub_commits=commits,
    )
    changes = changes_since(start, record)
    validation = None
    if inputs.validation_rows:
        completions_per_rank = ceil(settings.batch.global_batch_size / cluster.ranks)  # the plan has room for these
        validation = inputs.validation(settings, settings.batch.seed, completions_per_rank)
    lines = [
        *describe_ranks(settings, source.spec, cluster.ranks, cluster.on_gpu),
        *(("commit", f"{commit} of {name}") for name, commit in commits.items()),
        *plan.lines,
        *describe_run(wanted.batch, settings, cluster.ranks, inputs.train_rows, inputs.validation_rows),
        *describe_start(start, changes, settings.batch.max_steps),
    ]
    return CheckedJob(
        settings=settings,
        source=source,
        tokenizer=inputs.tokenizer,
        prompts=inputs.splits.train,
        sft_examples=inputs.sft_examples.rows,
        validation=validation,
        sampling=inputs.sampling,
        episodes=inputs.episodes,
        folder=folder,
        reference=reference,
        ref_adapters=ref_adapters,
        start=start,
        record=record,
        changes=changes,
        summary=summary(lines, notices),
    )


def _open_model(settings: Settings, commits: Mapping[str, str]) -> ModelSource:
    name = settings.model.model
    if adapter := AdapterFolder.at(Path(name).expanduser()):
        base = adapter.config.get("base_model_name_or_path") or "BASE_MODEL"
        raise UserError(
            f"--model {name} is a LoRA adapter. To start from it, pass --model {base} --adapters {name}. "
            "To continue its run, use --resume_from_checkpoint."
        )
    source = ModelSource.open(name, commits.get(name)).quantized(settings.model.quant_method)
    Lora.of(settings.model, source.spec)  # raises for a wrong --target_modules
    return source


def _open_reference(settings: Settings, source: ModelSource, commits: Mapping[str, str]) -> ModelSource | None:
    name = settings.model.ref_model
    if not (name and settings.loss.beta):
        return None
    return reference_source(name, source, source.commit if name == source.name else commits.get(name))


def _open_ref_adapters(settings: Settings, source: ModelSource) -> tuple[Lora, WeightFiles] | None:
    model = settings.model
    if not settings.loss.beta:
        return None
    if model.ref_adapters:
        return AdapterFolder.named("--ref_adapters", model.ref_adapters).open(source.spec)
    if model.adapters and not model.ref_model:
        notify(f"The KL reference is --model alone. To stay near the adapter, add --ref_adapters {model.adapters}.")
    return None


def _hub_commits(
    settings: Settings,
    source: ModelSource,
    reference: ModelSource | None,
    rewards: RewardContext,
    saved: Mapping[str, str],
) -> dict[str, str]:
    """Return the commit of each model that the run takes from the hub. `saved` has the checkpoint's."""
    commits = {model.name: model.commit for model in (source, reference) if model and model.commit}
    for name in settings.rewards.reward_model:
        model = rewards.given.get(name, Classifier(name)).model  # a script may have loaded it
        if isinstance(model, str) and is_hub_id(model):
            commits[model] = Snapshot.open(model, saved.get(model), "--reward_model").commit
    return commits
