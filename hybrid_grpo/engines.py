"""The trainer and its sampler, as the loop sees them: on the same devices, or each on its own."""

from contextlib import AbstractContextManager
from typing import Protocol

from hybrid_grpo.colocation import Colocation
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.parallel.policy import Policy
from hybrid_grpo.parallel.trainee import Trainee
from hybrid_grpo.resharding.origins import Origins
from hybrid_grpo.rollout.sampler import Sampler
from hybrid_grpo.runtime.errors import AgreedError
from hybrid_grpo.runtime.world import World


class Engines(Protocol):
    """All ranks make the same calls."""

    overlaps: bool  # whether the sampler stays usable after `sampling`, from any thread, while the policy trains
    trainee: Trainee
    policy: Policy

    def sync(self) -> int:
        """Give the sampler the policy's weights. Returns the bytes copied since the last call."""

    def sampling(self) -> AbstractContextManager[Sampler]:
        """The sampler, with the current weights."""


def start_engines(world: World, settings: Settings, origins: Origins) -> AbstractContextManager[Engines]:
    if len(set(world.gather((settings.parallel, settings.memory, settings.sampler)))) > 1:
        raise AgreedError("The nodes made different plans. Give all the same flags, and the same --gpu_memory_gb.")
    if not settings.sampler.uses_server:
        return Colocation(world, settings, origins)
    from hybrid_grpo.separation import Separation  # only this needs an HTTP client

    return Separation(world, settings, origins)
