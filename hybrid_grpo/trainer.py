"""The training loop. Every rank runs it."""

from contextlib import closing

from hybrid_grpo.algorithm.schedule import learning_rates
from hybrid_grpo.buffer import RolloutBuffer
from hybrid_grpo.checkpoint.resume import check_nodes_agree
from hybrid_grpo.checkpoint.save import Checkpointer
from hybrid_grpo.distributed.stop import stop_before_training
from hybrid_grpo.distributed.world import World
from hybrid_grpo.engines import start_engines
from hybrid_grpo.evaluate import Evaluator
from hybrid_grpo.job import Job
from hybrid_grpo.reporting.logger import RunLogger, monitor
from hybrid_grpo.rollout_manager import RolloutManager, start_reward_manager


def train(world: World, job: Job) -> None:
    with monitor(world, job.folder, job.settings.health):
        _train(world, job)


def _train(world: World, job: Job) -> None:
    settings, done = job.settings, job.start.step
    check_nodes_agree(world, job.folder, job.start, job.record)
    lacks_evaluation = job.validation is not None and not job.start.evaluated
    if done > job.steps or (done == job.steps and not lacks_evaluation):
        return
    reward_manager, notices = start_reward_manager(world, job)
    with (
        reward_manager,
        closing(RunLogger(world, job.folder, settings, done, job.claim_folder)) as logger,
        start_engines(world, settings, job.initial_weights) as engines,
    ):
        world.limit_waits(settings.health.ddp_timeout, watched=bool(settings.health.watchdog_minutes))
        policy, rollouts = engines.policy, RolloutManager(world, job, engines, reward_manager, logger)
        batches = RolloutBuffer(settings, job.prompts, job.sft_examples, rollouts.begin, policy, logger.timed)
        evaluator = Evaluator(world, job, rollouts.sampling, reward_manager, logger)
        checkpointer = Checkpointer(world, settings, job.source, job.record, engines.train_engine, batches, logger)
        rate_at = learning_rates(settings.optimizer, job.steps)
        for notice in notices:
            logger.say(notice)
        stop_before_training(world)

        with checkpointer.saving_on_error():
            if lacks_evaluation:
                checkpointer.note_evaluation(evaluator.run_if_due(done))
            for step in range(done + 1, job.steps + 1):
                batch = batches.for_step(step)  # samples, scores and takes advantages, unless a generation is left
                with logger.timed("train"):
                    update = policy.train_step(batch.samples, rate_at(step), batches.sft_examples(step))
                batches.trained(step, update.samples)
                logger.log(step, batch.samples, rollouts.report() | batch.metrics | update.metrics)
                checkpointer.after_step()  # first, so that a failed evaluation loses no step
                checkpointer.note_evaluation(evaluator.run_if_due(step))
