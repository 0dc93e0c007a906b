"""vLLM as a rollout engine inside the trainer's ranks. Import `args` before any module of vLLM itself."""
