"""Advantages, objectives and batch arithmetic, as pure functions."""
