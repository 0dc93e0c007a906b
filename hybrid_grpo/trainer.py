"""The training loop. Every rank runs it."""

from contextlib import closing

from hybrid_grpo.algorithm.schedule import learning_rates
from hybrid_grpo.batches.rollouts import Rollouts, start_scorer
from hybrid_grpo.batches.stream import Batches
from hybrid_grpo.checkpoint.continuity import check_nodes_agree
from hybrid_grpo.checkpoint.saver import Saver
from hybrid_grpo.engines import start_engines
from hybrid_grpo.evaluation.evaluator import Evaluator
from hybrid_grpo.job import Job
from hybrid_grpo.reporting.oversight import overseen
from hybrid_grpo.reporting.reporter import Reporter
from hybrid_grpo.runtime.stop import stop_before_training
from hybrid_grpo.runtime.world import World


def train(world: World, job: Job) -> None:
    with overseen(world, job.folder, job.settings.health):
        _train(world, job)


def _train(world: World, job: Job) -> None:
    settings, done = job.settings, job.start.step
    check_nodes_agree(world, job.folder, job.start, job.record)
    lacks_evaluation = job.validation is not None and not job.start.evaluated
    if done > job.steps or (done == job.steps and not lacks_evaluation):
        return
    scorer, notices = start_scorer(world, job)
    with (
        scorer,
        closing(Reporter(world, job.folder, settings, done, job.claim_folder)) as reporter,
        start_engines(world, settings, job.origins) as engines,
    ):
        world.limit_waits(settings.health.ddp_timeout, watched=bool(settings.health.watchdog_minutes))
        policy, rollouts = engines.policy, Rollouts(world, job, engines, scorer, reporter)
        batches = Batches(settings, job.prompts, job.demonstrations, rollouts.begin, policy, reporter.timed)
        evaluator = Evaluator(world, job, rollouts.sampling, scorer, reporter)
        saver = Saver(world, settings, job.source, job.record, engines.trainee, batches, reporter)
        rate_at = learning_rates(settings.optimizer, job.steps)
        for notice in notices:
            reporter.say(notice)
        stop_before_training(world)

        with saver.saving_on_error():
            if lacks_evaluation:
                saver.note_evaluation(evaluator.run_if_due(done))
            for step in range(done + 1, job.steps + 1):
                batch = batches.for_step(step)  # samples, scores and takes advantages, unless a generation is left
                with reporter.timed("train"):
                    update = policy.update(batch.samples, rate_at(step), batches.demonstrations(step))
                batches.trained(step, update.samples)
                reporter.log(step, batch.samples, rollouts.report() | batch.metrics | update.metrics)
                saver.after_step()  # first, so that an evaluation which crashes or outlasts the job loses no step
                saver.note_evaluation(evaluator.run_if_due(step))
