"""TRL's `GRPOConfig` and `GRPOTrainer`, as an adapter over the command's own settings and loop."""
