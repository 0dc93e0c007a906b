"""Reads config.json, refuses what the trainer would compute wrongly, and turns the rest into a `ModelSpec`."""

import importlib
import json
import pkgutil
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from hybrid_grpo.errors import UserError
from hybrid_grpo.models import families
from hybrid_grpo.models.fp8 import Fp8, find_format_problem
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
    """Return the spec of the model, or of its text model, as its family builds it."""
    text = config.get_text_config()
    spec = family_of(config).build_spec(text)
    if quantization_config(config):
        spec = replace(spec, quantization=Fp8.with_blocks(spec.tensors))
    if text is config:
        return spec
    return replace(spec, is_multimodal=True, head=replace(spec.head, tied=config.tie_word_embeddings))


def quantization_config(config: PreTrainedConfig) -> dict[str, Any]:
    """Return how the model's files are quantised. The result is empty if they are not."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return dict(next(filter(None, found), {}))


def family_of(config: PreTrainedConfig) -> ModuleType:
    return _load_family(config.model_type, config.name_or_path)


def _load_family(model_type: object, where: object) -> ModuleType:
    known = sorted(module.name for module in pkgutil.iter_modules(families.__path__))
    if (name := str(model_type).removesuffix("_text")) not in known:
        raise UserError(
            f"--model: {where} has model_type {model_type!r}, an architecture that is not supported. "
            f"Use a model of one of these types: {', '.join(known)}."
        )
    return importlib.import_module(f"{families.__name__}.{name}")


def _find_unsupported(config: PreTrainedConfig, family: ModuleType) -> str | None:
    """Return what is not supported, as a sentence whose subject is config.json, or None."""
    text = config.get_text_config()
    for key, required in ({"is_causal": True} | family.REQUIRED).items():
        allowed = list(required) if isinstance(required, set) else [required]
        if hasattr(text, key) and getattr(text, key) not in allowed:
            wanted = " or ".join(sorted(map(repr, allowed)))
            return f"has {key} = {getattr(text, key)!r}, which is not supported. Use a model with {wanted}."
    kind = "ForCausalLM" if text is config else "ForConditionalGeneration"
    if not all(name.endswith(kind) for name in config.architectures or ()):
        return f"describes a {config.architectures[0]}, which generates no text. Use a ...{kind} model."
    for rope in [text.rope_parameters] if "rope_type" in text.rope_parameters else text.rope_parameters.values():
        if rope["rope_type"] not in ROPE_TYPES:
            return f"has RoPE of type {rope['rope_type']!r}. Use a model with one of: {', '.join(ROPE_TYPES)}."
        if rope.get("partial_rotary_factor", 1) != 1 and not getattr(family, "PARTIAL_ROPE", False):
            return "has a partial_rotary_factor, which is not supported. Use a model that rotates whole heads."
    spec = describe(config)
    if spec.quantization and (problem := find_format_problem(quantization_config(config), spec.unquantized.tensors)):
        return problem
    has_window = any(getattr(layer.mixer, "window", None) for layer in spec.distinct_layers)
    if "sliding_attention" in (getattr(text, "layer_types", None) or ()) and not has_window:
        return 'has sliding-window attention, unsupported in this family. Use a model with "use_sliding_window": false.'
    return next(filter(None, (block.find_problem(spec.hidden) for block in spec.blocks)), None)
