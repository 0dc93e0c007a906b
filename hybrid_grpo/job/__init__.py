"""Reads and checks everything that a job needs before any weights load, so that a mistake costs seconds."""

from hybrid_grpo.job.inputs import InMemory
from hybrid_grpo.job.training import Job, check, prepare

__all__ = ["InMemory", "Job", "check", "prepare"]
