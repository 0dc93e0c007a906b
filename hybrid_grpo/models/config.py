"""Reads config.json, refuses what the trainer would compute wrongly, and turns the rest into a `ModelSpec`."""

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
from hybrid_grpo.models.spec import ModelSpec

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"  # lists the files of a model that has several
# The other kinds change their frequencies with the sequence's length, so packing would change the result.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file of the model."""
    try:
        values = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"--model: can't read {path}: {error}. Restore the file, or download it again.") from error
    if not isinstance(values, dict):
        raise UserError(f"--model: {path} must hold a JSON object. Restore the file, or download it again.")
    return values


def read_config(folder: Path) -> PreTrainedConfig:
    """Return the folder's Hugging Face config. Raise a UserError if the model is not supported."""
    path = folder / "config.json"
    family = _load_family(read_json_object(path).get("model_type"), path)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers' validators raise classes of several libraries
        raise UserError(f"--model: transformers rejects {path}: {error}. Correct that value.") from error
    if problem := _find_unsupported(config, family):
        raise UserError(f"--model: {path} {problem}")
    return config


def describe(config: PreTrainedConfig) -> ModelSpec:
    """Return the model's spec, as its family builds it."""
    return _load_family(config.model_type, config.name_or_path).build_spec(config)


def rotary_frequencies(config: PreTrainedConfig) -> tuple[torch.Tensor, float]:
    """Return RoPE's radians per position, [head_dim / 2], and its factor on cos and sin, as in transformers."""
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    width = families.head_dim(config)
    return 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, dtype=torch.float32) / width), 1.0


def _load_family(model_type: object, where: object) -> ModuleType:
    known = sorted(module.name for module in pkgutil.iter_modules(families.__path__))
    if model_type not in known:
        raise UserError(
            f"--model: {where} has model_type {model_type!r}, an architecture that is not supported. "
            f"Use a model of one of these types: {', '.join(known)}."
        )
    return importlib.import_module(f"{families.__name__}.{model_type}")


def _find_unsupported(config: PreTrainedConfig, family: ModuleType) -> str | None:
    """Return what is not supported, as a sentence whose subject is config.json, or None."""
    for key, required in family.REQUIRED.items():
        if getattr(config, key) != required:
            return f"has {key} = {getattr(config, key)!r}, which is not supported. Use a model with {required!r}."
    spec = family.build_spec(config)
    for block in spec.blocks:
        if problem := block.find_problem(spec.hidden):
            return problem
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
