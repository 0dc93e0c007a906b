"""PEFT's `LoraConfig` as flags."""

from dataclasses import fields
from math import sqrt
from typing import Any

from hybrid_grpo.runtime.errors import UserError

PEFT_TARGETS = ("q_proj", "v_proj")  # its default for each family that is supported
TRANSLATED = ("r", "lora_alpha", "lora_dropout", "target_modules", "use_rslora")
DESCRIPTIVE = ("task_type", "base_model_name_or_path", "peft_version")


def lora_flags(config: Any, disable_dropout: bool) -> dict[str, Any]:
    if getattr(config, "peft_type", None) != "LORA":
        raise UserError(f"peft_config is a {type(config).__name__}, and only LoRA is supported. Give a LoraConfig.")
    plain = type(config)()
    for name in (field.name for field in fields(config) if field.name not in TRANSLATED + DESCRIPTIVE):
        if (value := getattr(config, name)) != getattr(plain, name):
            raise UserError(f"peft_config has {name}={value!r}, and only plain LoRA is supported. Leave that out.")
    if config.task_type not in (None, "CAUSAL_LM"):
        raise UserError(f"peft_config has task_type={config.task_type!r}, which generates no text. Use 'CAUSAL_LM'.")
    targets = config.target_modules or PEFT_TARGETS
    return {
        "tuner_type": "lora",
        "lora_rank": config.r,
        "lora_alpha": config.lora_alpha * (sqrt(config.r) if config.use_rslora else 1),
        "lora_dropout": 0.0 if disable_dropout else config.lora_dropout,
        "target_modules": [targets] if isinstance(targets, str) else sorted(targets),
    }
