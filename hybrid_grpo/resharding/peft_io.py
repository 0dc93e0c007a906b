"""Reads and writes a LoRA adapter's folder in PEFT's format."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hybrid_grpo.errors import UserError
from hybrid_grpo.models.config import read_json_object
from hybrid_grpo.models.lora import LANGUAGE_MODEL, PEFT_PREFIX, Lora
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.resharding.layout import describe_difference
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes
from hybrid_grpo.resharding.safetensors_io import WeightFiles, stored_tensors

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
# With any of these, an adapter computes something other than W x + scale * B A x.
VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "layers_to_transform",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
)
# The other initialisations change the base's weights, which the folder doesn't hold.
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    config: dict[str, Any]

    @classmethod
    def at(cls, path: Path) -> "AdapterFolder | None":
        """Return the adapter at `path`, or None if there is none. Refuse anything but plain LoRA."""
        if not (path / ADAPTER_CONFIG).is_file():
            return None
        config = read_json_object(path / ADAPTER_CONFIG)
        found = [key for key in VARIANTS if config.get(key)]
        if config.get("peft_type") != "LORA":
            found.append("peft_type")
        if config.get("bias", "none") != "none":
            found.append("bias")
        if config.get("init_lora_weights", True) not in PLAIN_INITIALISATIONS:
            found.append("init_lora_weights")
        found += [
            key for key in ("r", "lora_alpha") if not isinstance(config.get(key), int | float) or config[key] <= 0
        ]
        if found:
            raise UserError(
                f"{path / ADAPTER_CONFIG} has {found[0]} = {config.get(found[0])!r}, and only plain LoRA is "
                "supported. Merge the adapter with PEFT's merge_and_unload(), and use the result."
            )
        return cls(path, config)

    @classmethod
    def named(cls, flag: str, name: str) -> "AdapterFolder":
        """Return the adapter that a flag names, or raise UserError."""
        if adapter := cls.at(Path(name).expanduser()):
            return adapter
        raise UserError(
            f"{flag} {name} has no {ADAPTER_CONFIG}. Give a LoRA checkpoint's folder. "
            "For an adapter on the hub, first run `hf download ID --local_dir FOLDER`."
        )

    @property
    def base_model(self) -> str:
        if not (name := self.config.get("base_model_name_or_path")):
            raise UserError(f"{self.path / ADAPTER_CONFIG} names no model. Set base_model_name_or_path there.")
        return name

    def open(self, spec: ModelSpec) -> tuple[Lora, WeightFiles]:
        """Check the adapter against the model, and return its description and its files.

        The targets come from the tensors' names, since the config may give them as a regular expression.
        """
        tensors = {tensor.name: tensor for tensor in stored_tensors(self.path / ADAPTER_FILE)}
        if spec.is_multimodal:  # it may be named for the text-only class, or for an older release of transformers
            other, own = rf"^{PEFT_PREFIX}(language_model\.)?model\.layers\.", f"{PEFT_PREFIX}{LANGUAGE_MODEL}layers."
            tensors = {re.sub(other, own, name): tensor for name, tensor in tensors.items()}
        rank, alpha = self.config["r"], self.config["lora_alpha"]
        everything = Lora.on(spec, rank, alpha)
        held = tuple(name for name in everything.projections if any(f".{name}.lora_" in key for key in tensors))
        lora = Lora.on(spec, rank, alpha, held) if held else everything
        shapes = checkpoint_shapes(lora)
        if difference := describe_difference(shapes, {name: tensor.shape for name, tensor in tensors.items()}):
            raise UserError(
                f"The adapter in {self.path} doesn't fit the model: {difference}. Use the model that it was trained "
                "on. Adapters on the embedding, the head, a vision tower or only some layers are not supported: merge "
                "those with PEFT's merge_and_unload()."
            )
        return replace(lora, rslora=bool(self.config.get("use_rslora"))), WeightFiles.of(tensors)


def write_adapter_config(folder: Path, lora: Lora, base_model: str) -> None:
    """Write adapter_config.json, with as few keys as possible, so that older releases of PEFT load it."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": lora.projections,
        "bias": "none",
        "inference_mode": True,
    }
    if lora.is_multimodal:  # a regular expression, since a vision tower's projections may have the same names
        config["target_modules"] = rf"{re.escape(LANGUAGE_MODEL)}.*\.({'|'.join(lora.projections)})"
    if lora.rslora:
        config["use_rslora"] = True
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
