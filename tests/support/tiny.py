"""The tiny models that `hybrid-grpo doctor` makes."""

from hybrid_grpo.models.tiny import STOP_IDS, TEMPLATE, VOCAB, tiny_config, tiny_tokenizer, write_tiny_model

__all__ = ["FAMILIES", "STOP_IDS", "TEMPLATE", "VOCAB", "tiny_config", "tiny_tokenizer", "write_tiny_model"]

FAMILIES = ("llama", "qwen2", "qwen3")
