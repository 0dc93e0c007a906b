"""Describes models without building them: blocks, `ModelSpec`, the families, LoRA adapters and a model's files."""
