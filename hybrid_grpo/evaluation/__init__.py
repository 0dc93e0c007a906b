"""Sampling and scoring prompts without training on them: during a run, or as a command."""
