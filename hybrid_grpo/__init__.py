"""GRPO with Megatron-Core training and vLLM sampling on the same GPUs."""
