"""config.json: read it, refuse what the trainer would compute wrongly, and describe the rest."""

import importlib
import json
import pkgutil
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from hybrid_grpo.errors import UserError
from hybrid_grpo.models import families
from hybrid_grpo.models.spec import Architecture, Dimensions, Experts

# The other kinds change their frequencies with the sequence's length, so packing would change the result.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"--model: can't read {path}: {error}. Restore the file, or download it again.") from error
    if not isinstance(values, dict):
        raise UserError(f"--model: {path} must hold a JSON object. Restore the file, or download it again.")
    return values


def read_config(folder: Path) -> PreTrainedConfig:
    path = folder / "config.json"
    family = _family(read_json_object(path).get("model_type"), path)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise classes of several libraries
        raise UserError(f"--model: transformers rejects {path}: {error}. Correct that value.") from error
    if problem := _unsupported(config, family):
        raise UserError(f"--model: {path} {problem}")
    return config


def describe(config: PreTrainedConfig) -> Architecture:
    family = _family(config.model_type, config.name_or_path)
    dims = Dimensions(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=_head_dim(config),
        vocab=config.vocab_size,
        tied=config.tie_word_embeddings,
        experts=_experts(config, family),
    )
    return Architecture(dims, tuple(family.tensors(dims)))


def rotary_frequencies(config: PreTrainedConfig) -> tuple[torch.Tensor, float]:
    """Radians per position, [head_dim / 2], and the factor on cos and sin, as transformers has them."""
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    width = _head_dim(config)
    return 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width), 1.0


def _head_dim(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _experts(config: PreTrainedConfig, family: ModuleType) -> Experts | None:
    return family.experts(config) if hasattr(family, "experts") else None


def _family(model_type: object, where: object) -> ModuleType:
    known = sorted(module.name for module in pkgutil.iter_modules(families.__path__))
    if model_type not in known:
        raise UserError(
            f"--model: {where} has model_type {model_type!r}, an architecture that is not supported. "
            f"Use a model of one of these types: {', '.join(known)}."
        )
    return importlib.import_module(f"{families.__name__}.{model_type}")


def _unsupported(config: PreTrainedConfig, family: ModuleType) -> str | None:
    for key, required in family.REQUIRED.items():
        if getattr(config, key) != required:
            return f"has {key} = {getattr(config, key)!r}, which is not supported. Use a model with {required!r}."
    if (experts := _experts(config, family)) and not 1 <= experts.per_token <= experts.count:
        return f"sends each token to {experts.per_token} of {experts.count} experts. Correct those values."
    if experts and (experts.intermediate % 8 or config.hidden_size % 8):
        return "has experts whose widths are no multiples of 8, as a grouped matrix product needs. Use another model."
    if not all(name.endswith("ForCausalLM") for name in config.architectures or ()):
        return f"describes a {config.architectures[0]}, which generates no text. Use a ...ForCausalLM model."
    if getattr(config, "quantization_config", None):
        return "describes quantised weights, which can't be trained. Use the unquantised model."
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        return 'uses sliding-window attention, which is not supported. Use a model with "use_sliding_window": false.'
    rope = config.rope_parameters
    if rope["rope_type"] not in ROPE_TYPES:
        return f"has RoPE of type {rope['rope_type']!r}. Use a model with one of: {', '.join(ROPE_TYPES)}."
    if rope.get("partial_rotary_factor", 1) != 1:
        return "has a partial_rotary_factor, which is not supported. Use a model that rotates whole heads."
    return None
