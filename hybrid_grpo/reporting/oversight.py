"""What surrounds all of a rank's work: the watchdog, and the log for the libraries' chatter."""

from collections.abc import Iterator
from contextlib import contextmanager

from hybrid_grpo.config.health import HealthSettings
from hybrid_grpo.reporting.chatter import chatter_to
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.runtime.watchdog import watched
from hybrid_grpo.runtime.world import World


@contextmanager
def overseen(world: World, folder: RunFolder, settings: HealthSettings) -> Iterator[None]:
    """All ranks enter together."""
    log = folder.rank_log(world.rank)
    with watched(world, settings.watchdog_minutes, log), chatter_to(log):
        yield
