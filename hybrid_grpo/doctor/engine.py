"""The trial run again, with Transformer Engine's layers."""

from collections.abc import Iterator

from hybrid_grpo.doctor.records import Finding, Visit
from hybrid_grpo.runtime.extensions import TRANSFORMER_ENGINE, extension


def check_transformer_engine(visit: Visit) -> Iterator[Finding]:
    world = visit.world
    if not all(world.gather(extension(TRANSFORMER_ENGINE).is_active)):
        yield Finding("Transformer Engine is not active", "skipped")
        return
    if visit.settings.model:
        yield Finding("the trial run has used the recipe's --transformer_impl", "skipped")
        return

    from hybrid_grpo.doctor.comparison import against_run, limits_for
    from hybrid_grpo.doctor.training import compare, train_on_all_ranks
    from hybrid_grpo.doctor.trial import Trial

    trial, run = Trial(visit.folder), visit.folder / TRANSFORMER_ENGINE
    flags = trial.read_flags() | {"transformer_impl": TRANSFORMER_ENGINE, "output_dir": str(run)}
    yield from train_on_all_ranks(world, flags)
    if world.is_main:
        yield compare(run, world.device)
        yield Finding.of_errors("against the local layers", against_run(run, trial.run), limits_for(run))
