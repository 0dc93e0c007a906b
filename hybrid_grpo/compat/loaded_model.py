"""A model that the script has loaded: the files that a run reads it from, and the way back for the trained weights."""

import gc
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import PreTrainedModel

from hybrid_grpo.checkpoint.manifest import TRAINING_STATE
from hybrid_grpo.checkpoint.shelf import checkpoints_in
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.config import describe, read_config
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.resharding.adapter_files import ADAPTER_CONFIG
from hybrid_grpo.resharding.files import tensors_in
from hybrid_grpo.resharding.model_layouts import transformers_layout
from hybrid_grpo.resharding.origins import MASTER, StoredModel
from hybrid_grpo.runtime.disk import draft_of, publish
from hybrid_grpo.runtime.errors import UserError

COPY = "initial-model"  # in the run's folder
IDLE_CONFIG_KEYS = ("_name_or_path", "dtype", "pad_token_id", "transformers_version", "use_cache")


def check_trainable(model: Any, lora: bool) -> None:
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
    """What the model, or the run, held on a GPU goes back to the driver."""
    model.to("cpu")
    gc.collect()
    torch.cuda.empty_cache()
    try:
        model.to(device)
    except torch.OutOfMemoryError:
        model.to("cpu")
        print(f"The trained model stays on the CPU, because {device} has no room for it.", file=sys.stderr)


def on_disk(model: PreTrainedModel, tokenizer: Any, settings: Settings) -> tuple[str, list[str]]:
    """The name of files that hold this very model, and notices. Writes them if there are none."""
    dtype = torch.bfloat16 if settings.model.torch_dtype == "bfloat16" else torch.float32
    if model.name_or_path and _is_stored_as(model.name_or_path, model, dtype):
        return model.name_or_path, []
    folder = RunFolder(Path(str(settings.output.output_dir)).expanduser().resolve())
    copy = folder.path / COPY
    if not settings.checkpoints.resume_from_checkpoint:
        folder.check_unused()
    elif copy.is_dir() and checkpoints_in(folder.path):
        notice = f"The model in memory differs from {copy}, which the run began with and keeps."
        return str(copy), [] if _is_stored_as(str(copy), model, dtype) else [notice]
    folder.create()
    with folder.lock():
        for stale in (copy, draft_of(copy)):
            shutil.rmtree(stale, ignore_errors=True)
        model.save_pretrained(draft_of(copy))
        tokenizer.save_pretrained(draft_of(copy))
        publish(draft_of(copy), copy)
    return str(copy), [f"No files hold the model as it is in memory, so it was saved to {copy}."]


def with_trained_weights(model: PreTrainedModel, checkpoint: Path) -> Any:
    """Changes `model` in place. As in TRL, adapters go into it, and the result is PEFT's wrapper."""
    if (checkpoint / ADAPTER_CONFIG).is_file():
        from peft import PeftModel

        return PeftModel.from_pretrained(model, checkpoint, torch_device="cpu")
    masters, own = checkpoint / TRAINING_STATE / MASTER, _by_checkpoint_name(model)
    for stored in tensors_in(masters if masters.is_dir() else checkpoint):  # bfloat16 rounds small updates away
        own[stored.name].copy_(stored[(slice(None),)])
    return model


def _is_stored_as(name: str, model: PreTrainedModel, dtype: torch.dtype) -> bool:
    """Whether a run in `dtype` would be the same from those files."""
    try:
        source = ModelSource.open(name)
        if _described(source.config) != _described(model.config):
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
    """Views of the model's memory. transformers stacks the experts, and a checkpoint holds each by itself."""
    layout, own = transformers_layout(describe(model.config), 1), model.state_dict()
    return own | {
        name: own[shard.local_name].flatten(0, 1)[shard.locate(shard.box).index]
        for name, (shard,) in layout.shards.items()
        if shard.local_name != name
    }


def _described(config: Any) -> dict[str, Any]:
    return {key: value for key, value in config.to_dict().items() if key not in IDLE_CONFIG_KEYS}
