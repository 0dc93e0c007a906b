"""Checks and plans a training run."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path

from hybrid_grpo.algorithm.schedule import total_steps
from hybrid_grpo.algorithm.validate import choose_algorithm
from hybrid_grpo.checkpoint.format import RunRecord
from hybrid_grpo.checkpoint.resume import changes_since, describe_start, find_resume_point, kept_flags
from hybrid_grpo.config.settings import Settings, choose_evaluation, idle_lora_flags
from hybrid_grpo.distributed.requirements import check_compiler
from hybrid_grpo.errors import UserError
from hybrid_grpo.job.inputs import CheckedJob, InMemory, Inputs, Job, check_gpus, check_rewards
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource, Snapshot, is_hub_id
from hybrid_grpo.parallel.extensions import check_extensions
from hybrid_grpo.planning.defaults import with_defaults
from hybrid_grpo.planning.hardware import Cluster
from hybrid_grpo.planning.planner import plan_run
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.reporting.summary import describe_ranks, describe_run, summary
from hybrid_grpo.reporting.trackers import check_installed
from hybrid_grpo.resharding.initial_weights import InitialWeights, StoredModel, reference_source
from hybrid_grpo.resharding.peft_io import AdapterFolder
from hybrid_grpo.rewards.base import Classifier, RewardContext


def prepare(asked: Settings, world_size: int, local_ranks: int, given: InMemory | None = None) -> Job:
    check_gpus(local_ranks)
    given = given or InMemory()
    job = check(asked, world_size, local_ranks, given, dry_run=False)
    architecture, checkpoint = job.source.architecture, job.start.checkpoint
    initial_weights = InitialWeights(
        StoredModel.open(job.source),
        StoredModel.open(job.reference) if job.reference else None,
        checkpoint.open(architecture, Lora.of(job.settings.model, architecture)) if checkpoint else None,
    )
    job.folder.create()
    return Job(
        **vars(job), initial_weights=initial_weights, rewards=replace(given.rewards, hub_commits=job.record.hub_commits)
    )


def check(asked: Settings, world_size: int, local_ranks: int, given: InMemory, *, dry_run: bool) -> CheckedJob:
    """Fetches no weights, and writes nothing."""
    cluster = Cluster.of(asked.hardware, world_size, local_ranks, dry_run=dry_run)
    elsewhere = dry_run and asked.hardware.gpus is not None
    if cluster.on_gpu and not elsewhere:
        check_compiler()
    check_installed(asked.output)
    output_dir = asked.output.output_dir or str(Path("output") / Path(asked.model.model).absolute().name)
    folder = RunFolder(Path(output_dir).expanduser())
    start = find_resume_point(asked.checkpoints.resume_from_checkpoint, folder)
    source = _open_model(asked, start.hub_commits)
    kept = kept_flags(start, asked.flat(), asdict(cluster))
    wanted = asked.changed(**kept, output_dir=output_dir)
    settings, notices = _with_defaults(wanted, source, cluster, given)
    notices += check_extensions(settings.parallel.transformer_impl, for_other_gpus=elsewhere)
    reference = _open_reference(settings, source, start.hub_commits)
    commits = _hub_commits(settings, source, reference, given.rewards, start.hub_commits)
    earlier = start.checkpoint.record if start.checkpoint else None
    started = earlier.started if earlier else datetime.now().isoformat(timespec="seconds")

    inputs = Inputs.load(settings, source, given, datetime.fromisoformat(started), earlier.data if earlier else {})
    notices += inputs.notices
    rewards = replace(given.rewards, hub_commits=commits)
    notices += check_rewards(settings.rewards, settings.flat(), inputs.every_prompt, rewards, dry_run=dry_run)
    train, held = inputs.splits.train, inputs.splits.validation
    steps = total_steps(settings.batch, cluster.ranks, len(train))
    positions, has_run = source.config.max_position_embeddings, "micro_batch_tokens" in kept  # the whole plan is kept
    plan = plan_run(
        settings,
        source.architecture,
        cluster,
        inputs.longest_prompt,
        positions=positions,
        has_run=has_run,
        hub_commits=commits,
    )
    settings = plan.settings.changed(max_length=inputs.limit, max_steps=steps)

    progress = earlier.progress if earlier else {}
    record = RunRecord(
        asked.flat(), settings.flat(), plan.flags, asdict(cluster), inputs.digests, started, progress, commits
    )
    changes = changes_since(start, record)
    lines = [
        *describe_ranks(settings, source.architecture, cluster.ranks, cluster.on_gpu),
        *(("commit", f"{commit} of {name}") for name, commit in commits.items()),
        *plan.lines,
        *describe_run(wanted.batch, settings, cluster.ranks, len(train), len(held)),
        *describe_start(start, changes, steps),
    ]
    return CheckedJob(
        settings=settings,
        source=source,
        tokenizer=inputs.tokenizer,
        prompts=train,
        sft_examples=inputs.sft_examples.rows,
        validation=inputs.validation(settings, cluster.ranks),
        sampling=inputs.sampling,
        episodes=inputs.episodes,
        steps=steps,
        folder=folder,
        reference=reference,
        start=start,
        record=record,
        changes=changes,
        summary=summary(lines, [*start.notices, *notices, *plan.notices]),
    )


def _open_model(settings: Settings, commits: Mapping[str, str]) -> ModelSource:
    name = settings.model.model
    if AdapterFolder.at(Path(name).expanduser()):
        raise UserError(
            f"--model {name} is a LoRA adapter. Carry its run on with --resume_from_checkpoint, "
            "or make a model of it with `hybrid-grpo convert --merge_lora true`."
        )
    source = ModelSource.open(name, commits.get(name))
    Lora.of(settings.model, source.architecture)  # refuses a wrong --target_modules
    return source


def _open_reference(settings: Settings, source: ModelSource, commits: Mapping[str, str]) -> ModelSource | None:
    name = settings.model.ref_model
    if not (name and settings.loss.beta):
        return None
    return reference_source(name, source, source.commit if name == source.name else commits.get(name))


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


def _with_defaults(
    asked: Settings, source: ModelSource, cluster: Cluster, given: InMemory
) -> tuple[Settings, list[str]]:
    """All that can be chosen without the data, and the notices so far."""
    rewards, positions = asked.rewards, source.config.max_position_embeddings
    asked = asked.changed(**asked.episodes.chosen(asked.sampling, asked.sampler, positions))
    algorithm, algorithm_notices = choose_algorithm(asked, cluster.ranks)
    settings = asked.changed(
        **algorithm,
        **rewards.chosen(asked.episodes.written_length(asked.sampling.max_completion_length)),
        reward_weights=rewards.reward_weights or [1.0] * len(rewards.names),
        use_vllm=asked.compatibility.use_vllm(asked.sampler.use_vllm),
    )
    choices = with_defaults(settings, source.architecture.dims, cluster)
    settings, evaluation_notices = choose_evaluation(choices.settings, has_rows=given.validation is not None)
    notices = idle_lora_flags(settings.model) + settings.episodes.notices
    if settings.batch.async_generate and not settings.sampler.uses_server:
        notices.append("--async_generate saves no time without a server: add --vllm_mode server or --vllm_device auto.")
    if settings.model.ref_model and not settings.loss.beta:
        notices.append("--ref_model has no effect with --beta 0.")
    return settings, [*notices, *algorithm_notices, *choices.notices, *evaluation_notices, *asked.compatibility.notices]
