"""Keeps `hybrid_grpo.runtime.errors.UserError` importable, as released."""
