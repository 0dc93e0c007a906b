"""The released import path of `UserError`."""

from hybrid_grpo.errors import UserError

__all__ = ["UserError"]
