"""The tiny run again, with Transformer Engine's layers."""

from collections.abc import Iterator

from hybrid_grpo.doctor.records import Finding, Visit
from hybrid_grpo.runtime.extensions import TRANSFORMER_ENGINE, extension


def check_transformer_engine(visit: Visit) -> Iterator[Finding]:
    if not all(visit.world.gather(extension(TRANSFORMER_ENGINE).is_active)):
        yield Finding("Transformer Engine is not active", "skipped")
        return

    from hybrid_grpo.doctor.comparison import LIMITS, against_run
    from hybrid_grpo.doctor.trial import run_and_compare

    yield from run_and_compare(visit, TRANSFORMER_ENGINE)
    if visit.world.is_main:
        errors = against_run(visit.folder / TRANSFORMER_ENGINE, visit.folder / "local")
        yield Finding.of_errors("against the local layers", errors, LIMITS[visit.settings.torch_dtype])
