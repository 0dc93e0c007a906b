"""The training loop. Every rank runs it."""

from hybrid_grpo.algorithm.schedule import learning_rates
from hybrid_grpo.batches.rollouts import Rollouts, start_scorer
from hybrid_grpo.batches.stream import Batches
from hybrid_grpo.checkpoint.saver import Saver
from hybrid_grpo.colocation import Colocation
from hybrid_grpo.job import Job
from hybrid_grpo.reporting.reporter import Reporter
from hybrid_grpo.runtime.errors import AgreedError
from hybrid_grpo.runtime.world import World


def train(world: World, job: Job) -> None:
    settings = job.settings
    scorer, notices = start_scorer(world, job)
    reporter = Reporter(world, job.folder, settings.output, job.steps, settings.flat())
    colocation = Colocation(world, settings, job.source, job.files)
    policy = colocation.policy
    saver = Saver(
        world, job.folder.path, job.source.folder, settings.output.save_steps, job.steps, settings.sampler.bucket_bytes
    )
    rollouts = Rollouts(world, job, colocation, scorer, reporter)
    batches = Batches(settings, job.prompts, getattr(job, "demonstrations", ()), rollouts, policy, reporter.timed)
    rates, first_step = learning_rates(settings.optimizer, job.steps), policy.version + 1
    for notice in notices:
        reporter.say(notice)

    def save() -> None:
        reporter.say(f"saved {saver.save(policy.version, policy.model.weights)}")

    try:
        for step in range(first_step, job.steps + 1):
            batch = batches.for_step(step)  # samples, scores and takes advantages, unless a generation is left
            with reporter.timed("train"):
                update = policy.update(batch.samples, rates[step - 1], batches.demonstrations(step))
            batches.trained(step, update.samples)
            reporter.log(step, batch.samples, rollouts.report() | batch.metrics | update.metrics)
            if saver.is_due(step):
                save()
    except AgreedError:  # a reward has failed, between two updates: keep what was learnt
        if policy.version >= first_step and not saver.is_due(policy.version):
            save()
        raise
    finally:
        scorer.close()
        reporter.close()
    colocation.close()
