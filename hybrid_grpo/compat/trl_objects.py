"""The models and reward functions that a script passes to `GRPOTrainer` as objects."""

import gc
import inspect
import shutil
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import PreTrainedModel

from hybrid_grpo.checkpoint.folder import TRAINING_STATE, checkpoints_in
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.errors import UserError, notify
from hybrid_grpo.files import publish, temporary_path
from hybrid_grpo.models.config import describe, read_config
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.resharding.initial_weights import MASTER, StoredModel
from hybrid_grpo.resharding.model_layouts import transformers_layout
from hybrid_grpo.resharding.peft_io import ADAPTER_CONFIG
from hybrid_grpo.resharding.safetensors_io import tensors_in
from hybrid_grpo.rewards.base import Classifier, RewardContext
from hybrid_grpo.rewards.builtin import BUILT_INS

COPY = "initial-model"  # in the run's folder
IGNORED_CONFIG_KEYS = ("_name_or_path", "dtype", "pad_token_id", "transformers_version", "use_cache")


def check_trainable(model: Any, lora: bool) -> None:
    """Raise UserError unless this loaded model can be trained."""
    if hasattr(model, "peft_config"):
        raise UserError(
            "The model has PEFT adapters. Give the base model and peft_config=; to start from a trained adapter, "
            "give model.merge_and_unload().requires_grad_()."
        )
    if not isinstance(model, PreTrainedModel):
        raise UserError(f"model is {model!r:.60}. Give a name, a folder or a transformers ...ForCausalLM model.")
    devices = sorted({str(parameter.device) for parameter in model.parameters()})
    if len(devices) > 1 or devices == ["meta"]:
        raise UserError(f"The model is on {' and '.join(devices)}. Load it with no device_map, or give its name.")
    if not lora and (frozen := [name for name, value in model.named_parameters() if not value.requires_grad]):
        raise UserError(
            f"The model's {frozen[0]} is frozen, and full fine-tuning trains every weight. "
            "Call model.requires_grad_(), or give peft_config=."
        )
    if lora and not find_spec("peft"):
        raise UserError("A loaded model takes its trained adapters through PEFT. Install peft, or give a model's name.")
    with TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        try:
            read_config(Path(folder))
        except UserError as error:
            raise UserError(str(error).replace(f"--model: {folder}/", "The model's ")) from error


def move(model: Any, device: torch.device) -> None:
    """Move the model to `device` if it fits. The GPU memory that the model or the run held is released first."""
    model.to("cpu")
    gc.collect()
    torch.cuda.empty_cache()
    try:
        model.to(device)
    except torch.OutOfMemoryError:
        model.to("cpu")
        print(f"The trained model stays on the CPU, because {device} has no room for it.", file=sys.stderr)


def on_disk(model: PreTrainedModel, tokenizer: Any, settings: Settings) -> str:
    """Return a hub id or folder that has exactly this model's weights. Saves the model if there is none."""
    dtype = torch.bfloat16 if settings.model.torch_dtype == "bfloat16" else torch.float32
    if model.name_or_path and _is_stored_as(model.name_or_path, model, dtype):
        return model.name_or_path
    folder = RunFolder(Path(str(settings.output.output_dir)).expanduser().resolve())
    copy = folder.path / COPY
    if not settings.checkpoints.resume_from_checkpoint:
        folder.check_unused()
    elif copy.is_dir() and checkpoints_in(folder.path):
        if not _is_stored_as(str(copy), model, dtype):
            notify(f"The model in memory differs from {copy}, which the run began with and keeps.")
        return str(copy)
    folder.create()
    with folder.lock():
        for stale in (copy, temporary_path(copy)):
            shutil.rmtree(stale, ignore_errors=True)
        model.save_pretrained(temporary_path(copy))
        tokenizer.save_pretrained(temporary_path(copy))
        publish(temporary_path(copy), copy)
    notify(f"No files hold the model as it is in memory, so it was saved to {copy}.")
    return str(copy)


def with_trained_weights(model: PreTrainedModel, checkpoint: Path) -> Any:
    """Load a checkpoint into `model` in place, and return it. With LoRA, return PEFT's wrapper, as TRL does."""
    if (checkpoint / ADAPTER_CONFIG).is_file():
        from peft import PeftModel

        return PeftModel.from_pretrained(model, checkpoint, torch_device="cpu")
    masters, own = checkpoint / TRAINING_STATE / MASTER, _by_checkpoint_name(model)
    for stored in tensors_in(masters if masters.is_dir() else checkpoint):  # bfloat16 rounds small updates away
        own[stored.name].copy_(stored[(slice(None),)])
    return model


def _is_stored_as(name: str, model: PreTrainedModel, dtype: torch.dtype) -> bool:
    """Return whether training from these files in `dtype` would equal training from the loaded model."""
    try:
        source = ModelSource.open(name)
        if _comparable_config(source.config) != _comparable_config(model.config):
            return False
        tokenizer, listed = source.load_tokenizer(), model.generation_config.eos_token_id
        stop_ids = {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None}
        stored, own = StoredModel.open(source).files.tensors, _by_checkpoint_name(model)
    except UserError:
        return False
    return stop_ids == set(source.stop_ids(tokenizer)) and all(
        key in own and torch.equal(tensor[(slice(None),)].to(dtype), own[key].to(dtype))
        for key, tensor in stored.items()
    )


def _by_checkpoint_name(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Return views of the model's weights by checkpoint name. transformers stacks experts, and checkpoints don't."""
    layout, own = transformers_layout(describe(model.config), 1), model.state_dict()
    return own | {
        name: own[shard.local_name].flatten(0, 1)[shard.locate(shard.box).index]
        for name, (shard,) in layout.shards.items()
        if shard.local_name != name
    }


def _comparable_config(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if key not in IGNORED_CONFIG_KEYS}


@dataclass(frozen=True)
class ScriptRewards:
    """A script's reward functions and models, as flags and named objects."""

    flags: dict[str, Any]  # reward_funcs, reward_model, and reward_weights in their order
    context: RewardContext

    @classmethod
    def of(cls, rewards: Any, tokenizers: Any, flags: Mapping[str, Any]) -> "ScriptRewards":
        """Name and order the rewards. `flags` come from GRPOConfig, whose reward_model follows the script's rewards."""
        rewards = _as_list(rewards)
        tokenizers = _as_list(tokenizers) or [None] * len(rewards)
        if len(tokenizers) != len(rewards):
            raise UserError(
                f"reward_processing_classes has {len(tokenizers)} entries for {len(rewards)} reward_funcs. "
                "Give one for each, with None for a function."
            )
        entries = [
            _name_reward(*pair, bool(flags.get("external_plugins"))) for pair in zip(rewards, tokenizers, strict=True)
        ]
        entries += [(name, Classifier(name)) for name in _as_list(flags.get("reward_model"))]
        named: dict[str, Any] = {}
        for name, reward in entries:
            named[name if reward is None else _unique_name(name, named)] = reward
        weights = _as_list(flags.get("reward_weights")) or [1.0] * len(entries)
        if not len(weights) == len(entries) == len(named):
            raise UserError(
                f"There are {len(weights)} reward_weights for the rewards {', '.join(named)}. "
                "Name each reward once, and give one weight for each, in that order."
            )
        # The planner sizes the models that it can find by their names.
        models = [
            name for name, reward in named.items() if isinstance(reward, Classifier) and name == _model_name(reward)
        ]
        functions = [name for name in named if name not in models]
        by_name = dict(zip(named, weights, strict=True))
        ordered = [by_name[name] for name in functions + models]
        return cls(
            {"reward_funcs": functions, "reward_model": models, "reward_weights": ordered},
            RewardContext(given={name: each for name, each in named.items() if each is not None}, trl_shapes=True),
        )


def _name_reward(reward: Any, tokenizer: Any, has_plugins: bool) -> tuple[str, Any]:
    """Return a reward's name and its object. The object is None for a built-in or a plugin's reward."""
    if isinstance(reward, PreTrainedModel):
        if not type(reward).__name__.endswith("ForSequenceClassification"):
            raise UserError(
                f"reward_funcs has a {type(reward).__name__}, which has no head for scores. "
                "Give a ...ForSequenceClassification model, or call this one from a function."
            )
        # Only the ranks that score take it back to their GPU.
        return reward.name_or_path or type(reward).__name__, Classifier(reward.to("cpu"), tokenizer)
    if isinstance(reward, str | Path):
        name = str(reward)
        is_ours = name in BUILT_INS or (has_plugins and "/" not in name and not Path(name).is_dir())
        return name, None if is_ours else Classifier(name, tokenizer)
    if not callable(reward) or inspect.isclass(reward):
        raise UserError(f"reward_funcs has {reward!r:.60}. Give functions, callable objects, models or their names.")
    function = reward.func if isinstance(reward, partial) and not hasattr(reward, "__name__") else reward
    return getattr(function, "__name__", type(function).__name__), reward


def _model_name(classifier: Classifier) -> str:
    return classifier.model if isinstance(classifier.model, str) else classifier.model.name_or_path


def _unique_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, with a number added if it is taken. Lambdas, and closures of one function, share a name."""
    return next(new for index in count(1) if (new := name if index == 1 else f"{name}_{index}") not in taken)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
