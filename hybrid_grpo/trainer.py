"""The training loop, and the objects that it works with. Every rank runs this file and makes the same calls."""

from collections.abc import Iterable
from contextlib import closing
from typing import Protocol

from hybrid_grpo.algorithm.schedule import learning_rates
from hybrid_grpo.batches import make_batches, samples_with_advantages
from hybrid_grpo.buffer import RolloutBuffer
from hybrid_grpo.checkpoint.folder import checkpoint_path
from hybrid_grpo.checkpoint.resume import check_nodes_agree
from hybrid_grpo.checkpoint.save import Checkpointer
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.distributed.stop import stop_before_training
from hybrid_grpo.distributed.world import World
from hybrid_grpo.engines import start_engines
from hybrid_grpo.errors import collect_notices, show
from hybrid_grpo.evaluate import Evaluator
from hybrid_grpo.hub import HubRepo, model_card
from hybrid_grpo.job import Job
from hybrid_grpo.parallel.policy import Policy
from hybrid_grpo.reporting.logger import RunLogger, monitor
from hybrid_grpo.rollout_manager import RolloutManager, start_reward_manager


def run_steps(
    steps: Iterable[int],
    settings: ResolvedSettings,
    buffer: RolloutBuffer,
    rollout: RolloutManager,
    policy: Policy,
    logger: RunLogger,
    checkpointer: Checkpointer,
    evaluator: Evaluator,
) -> None:
    """Run GRPO for these optimizer steps, which count from 1."""
    learning_rate_at = learning_rates(settings.optimizer, settings.batch.max_steps)
    for step in steps:
        if buffer.is_empty():
            groups = buffer.prefetched_groups()  # empty without --async_generate
            while prompts := buffer.next_prompts(groups, step):  # once, or with --dynamic_sample until rewards differ
                rollout.sync_weights()
                groups += rollout.score(rollout.generate(prompts))
            with logger.timed("train"):  # these may compute old-policy or reference log-probabilities
                samples = samples_with_advantages(buffer.groups_to_train_on(groups), policy, settings)
                buffer.add(make_batches(samples, groups, step, policy, settings), groups)

        batch = buffer.next_batch(step)
        if prompts := buffer.prompts_to_prefetch(step):  # --async_generate samples while this step trains
            rollout.sync_weights()
            buffer.prefetch(prompts, rollout.generate_async(prompts))

        sft_examples = buffer.sft_examples(step)  # empty unless CHORD mixes in a supervised loss
        with logger.timed("train"):
            result = policy.train_step(batch.samples, learning_rate_at(step), sft_examples)
        buffer.finish_step(step, result.samples)

        logger.log(step, batch.samples, rollout.take_metrics() | batch.metrics | result.metrics)
        checkpointer.save_if_due()  # before the evaluation, so that a crash there loses no step
        checkpointer.record_eval_reward(evaluator.run_if_due(step))


class Callbacks(Protocol):
    """A script's code, which runs between the steps."""

    def begin(self, buffer: RolloutBuffer, logger: RunLogger, checkpointer: Checkpointer, evaluator: Evaluator) -> None:
        """Take the parts of the run, before its first evaluation or step."""

    def around(self, steps: range) -> Iterable[int]:
        """Yield the steps to run, which may end early."""


def train(world: World, job: Job) -> None:
    """Run `hybrid-grpo train` on this rank. With --push_to_hub, upload the last checkpoint afterwards."""
    with world.sync_errors():  # first, so that a wrong token or name costs no training
        repo = HubRepo.create(job.settings.output) if world.is_main and job.settings.output.push_to_hub else None
    run_job(world, job)
    if repo:
        last = checkpoint_path(job.folder.path, max(job.steps, job.start.step))
        repo.upload(last, model_card(repo.id, job.settings))
        show(f"pushed {last} to {repo.id}")


def run_job(world: World, job: Job, callbacks: Callbacks | None = None) -> None:
    """Start the rewards, the trainer and the sampler, restore a checkpoint's state, and run the remaining steps."""
    with monitor(world, job.folder, job.settings.health):
        check_nodes_agree(world, job.folder, job.start, job.record)
        if _is_finished(job) and (saved := job.initial_weights.resumed):  # unless its last checkpoint is damaged
            job = job.resumed_after(world, saved.check(world))
        if not _is_finished(job):
            _start_and_run(world, job, callbacks)


def _start_and_run(world: World, job: Job, callbacks: Callbacks | None) -> None:
    settings, steps_done = job.settings, job.start.step
    with collect_notices() as notices:  # shown once the logger has started
        reward_manager = start_reward_manager(world, job)
    with (
        reward_manager,
        closing(RunLogger(world, job.folder, settings, steps_done, job.claim_folder)) as logger,
        start_engines(world, settings, job.initial_weights) as engines,
    ):
        if engines.policy.version != steps_done:  # the checkpoint was damaged, and an older one was loaded
            steps_done = engines.policy.version
            job = job.resumed_after(world, steps_done)
            logger.start_over(steps_done, job.claim_folder)
        world.limit_waits(settings.health.ddp_timeout, watched=bool(settings.health.watchdog_minutes))
        buffer = RolloutBuffer(settings, job.prompts, job.sft_examples)
        rollout = RolloutManager(world, job, engines, reward_manager, logger, buffer.carried)
        evaluator = Evaluator(world, job, rollout.sampling, reward_manager, logger)
        with collect_notices() as resume_notices:  # every rank has the same
            checkpointer = Checkpointer(world, settings, job.source, job.record, engines.train_engine, buffer, logger)
        for notice in notices + resume_notices:
            logger.say(notice)
        stop_before_training(world)

        with logger.finishing_writes(), checkpointer.saving_on_error():
            if callbacks:
                callbacks.begin(buffer, logger, checkpointer, evaluator)
            if _lacks_evaluation(job):
                checkpointer.record_eval_reward(evaluator.run_if_due(steps_done))
            remaining = range(steps_done + 1, job.steps + 1)
            steps = callbacks.around(remaining) if callbacks else remaining
            run_steps(steps, settings, buffer, rollout, engines.policy, logger, checkpointer, evaluator)


def _is_finished(job: Job) -> bool:
    return job.start.step > job.steps or (job.start.step == job.steps and not _lacks_evaluation(job))


def _lacks_evaluation(job: Job) -> bool:
    """Return whether the starting weights have yet to be evaluated. A run can end between a save and its evaluation."""
    return job.validation is not None and not job.start.evaluated
