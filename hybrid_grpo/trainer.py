"""The training loop. Every rank runs it."""

from itertools import chain

from hybrid_grpo.algorithm.advantages import with_advantages
from hybrid_grpo.algorithm.batching import prompts_per_step
from hybrid_grpo.algorithm.schedule import learning_rates
from hybrid_grpo.checkpoint.saver import Saver
from hybrid_grpo.colocation import Colocation
from hybrid_grpo.data.order import PromptOrder
from hybrid_grpo.job import Job
from hybrid_grpo.reporting.reporter import Reporter
from hybrid_grpo.rewards.scorer import Scorer
from hybrid_grpo.rollout.groups import sample_groups
from hybrid_grpo.runtime.world import World


def train(world: World, job: Job) -> None:
    settings, seed, group_size = job.settings, job.settings.batch.seed, job.settings.batch.num_generations
    prompts = PromptOrder(job.prompts, prompts_per_step(settings.batch, world.size), seed)
    with world.agreeing():
        scorer = Scorer(settings.rewards, job.columns)
        notices = scorer.check(job.prompts) if world.is_main else []
    colocation = Colocation(world, settings, job.source, job.files)
    policy = colocation.policy
    reporter = Reporter(world, job.folder, settings.output, job.steps, settings.flat())
    saver = Saver(
        world, job.folder.path, job.source.folder, settings.output.save_steps, job.steps, settings.sampler.bucket_bytes
    )
    for notice in notices:
        reporter.say(notice)

    for step, learning_rate in enumerate(learning_rates(settings.optimizer, job.steps), start=1):
        with reporter.timed("sync"):
            synced_bytes = colocation.sync()
        with reporter.timed("sample"), colocation.sampling() as sampler:
            groups = sample_groups(
                sampler,
                prompts.for_step(step),
                num_generations=group_size,
                options=job.sampling,
                seed=seed,
                tokenizer=job.tokenizer,
            )
        with reporter.timed("reward"):
            batch = with_advantages(chain.from_iterable(world.gather(scorer.score(groups))))
        with reporter.timed("train"):
            metrics = policy.update(batch, learning_rate)
        reporter.log(step, batch, metrics | {"sync/bytes": synced_bytes})
        if saver.is_due(step):
            reporter.say(f"saved {saver.save(step, policy.model.weights)}")

    reporter.close()
    colocation.close()
