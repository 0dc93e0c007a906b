"""All that can be read and checked before any weights load, so that a mistake costs seconds."""

from hybrid_grpo.job.inputs import InMemory, Job
from hybrid_grpo.job.training import check, prepare

__all__ = ["InMemory", "Job", "check", "prepare"]
