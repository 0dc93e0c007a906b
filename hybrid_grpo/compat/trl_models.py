"""The model that a script gives to `GRPOTrainer`: hands it to the run as files, and fills it afterwards."""

import gc
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from hybrid_grpo.checkpoint.folder import TRAINING_STATE, checkpoints_in
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.errors import UserError, notify, show
from hybrid_grpo.files import publish, temporary_path
from hybrid_grpo.models.config import describe, quantization_config, read_config
from hybrid_grpo.models.lora import LANGUAGE_MODEL, PEFT_PREFIX
from hybrid_grpo.models.mixers import CONV_WEIGHT
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.resharding.initial_weights import MASTER
from hybrid_grpo.resharding.model_layouts import transformers_layout
from hybrid_grpo.resharding.peft_io import ADAPTER_CONFIG, ADAPTER_FILE, AdapterFolder
from hybrid_grpo.resharding.safetensors_io import StoredTensor, WeightFiles, tensors_in

COPY, ADAPTER_COPY = "initial-model", "initial-adapter"  # in the run's folder
IGNORED_CONFIG_KEYS = ("_name_or_path", "dtype", "pad_token_id", "transformers_version", "use_cache")


def has_adapter(model: Any) -> bool:
    """Return whether this is a PeftModel. A script that has none need not have PEFT installed."""
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def check_trainable(model: Any, lora: bool) -> None:
    """Raise UserError unless this loaded model can be trained."""
    if has_adapter(model):
        _check_adapter(model)
        model = model.get_base_model()
    elif hasattr(model, "peft_config"):
        raise UserError(
            "The model has PEFT adapters, and is no PeftModel. Load its base model, and give "
            "PeftModel.from_pretrained(base, adapter, is_trainable=True)."
        )
    if not isinstance(model, PreTrainedModel):
        raise UserError(f"model is {model!r:.60}. Give a name, a folder or a transformers ...ForCausalLM model.")
    if quantization_config(model.config):
        raise UserError("The model is quantised. Give the name or the folder of an FP8 or unquantised model instead.")
    devices = sorted({str(parameter.device) for parameter in model.parameters()})
    if len(devices) > 1 or devices == ["meta"]:
        raise UserError(f"The model is on {' and '.join(devices)}. Load it with no device_map, or give its name.")
    if lora and not find_spec("peft"):
        raise UserError("A loaded model takes its trained adapters through PEFT. Install peft, or give a model's name.")
    with TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        try:
            read_config(Path(folder))
        except UserError as error:
            raise UserError(str(error).replace(f"--model: {folder}/", "The model's ")) from error
    tower = describe(model.config).carried  # never trained
    frozen = [name for name, value in model.named_parameters() if not (value.requires_grad or name.startswith(tower))]
    if frozen and not lora:
        raise UserError(
            f"The model's {frozen[0]} is frozen, and full fine-tuning trains every weight. "
            "Call model.requires_grad_(), or give peft_config=."
        )


def move(model: Any, device: torch.device | str) -> None:
    """Move the model to `device` if it fits. The GPU memory that the model or the run held is released first."""
    model.to("cpu")
    gc.collect()
    torch.cuda.empty_cache()
    try:
        model.to(device)
    except torch.OutOfMemoryError:
        model.to("cpu")
        show(f"The trained model stays on the CPU, because {device} has no room for it.")


def on_disk(model: Any, tokenizer: Any, settings: Settings) -> tuple[str, str | None]:
    """Return a hub id or folder with exactly this model's weights, and the folder of its adapter if it has one.

    What no files hold is saved in the run's folder. A resumed run keeps the copies that it began with.
    """
    folder, dtype = RunFolder(_output_dir(settings)), _dtype(settings)
    resumes = bool(settings.checkpoints.resume_from_checkpoint)

    def copied(name: str, what: str, holds_it: Callable[[Path], bool], save: Callable[[Path], None]) -> str:
        copy = folder.path / name
        if not resumes:
            folder.check_unused()
        elif copy.is_dir() and checkpoints_in(folder.path):
            if not holds_it(copy):
                notify(f"The {what} in memory differs from {copy}, which the run began with and keeps.")
            return str(copy)
        folder.create()
        with folder.lock():
            for stale in (copy, temporary_path(copy)):
                shutil.rmtree(stale, ignore_errors=True)
            save(temporary_path(copy))
            publish(temporary_path(copy), copy)
        notify(f"The {what} was saved to {copy} as it is in memory, and the run starts from there.")
        return str(copy)

    base = _base(model)
    name = _stored_name(base, dtype) or copied(
        COPY, "model", lambda copy: _is_stored_as(str(copy), base, dtype), partial(_save_base, base, tokenizer)
    )
    if not has_adapter(model):
        return name, None
    return name, copied(ADAPTER_COPY, "adapter", partial(holds, model), partial(_save_adapter, model))


@contextmanager
def on_disk_briefly(model: Any, tokenizer: Any, settings: Settings) -> Iterator[tuple[str, str | None]]:
    """Yield what `on_disk` returns, but remove any copies afterwards. They are in output_dir, which all nodes share."""
    RunFolder(_output_dir(settings)).create()
    with TemporaryDirectory(prefix=".evaluate-", dir=_output_dir(settings)) as scratch:
        base, copy, adapter = _base(model), Path(scratch) / COPY, Path(scratch) / ADAPTER_COPY
        if not (name := _stored_name(base, _dtype(settings))):
            _save_base(base, tokenizer, copy)
        if has_adapter(model):
            _save_adapter(model, adapter)
        yield name or str(copy), str(adapter) if has_adapter(model) else None


def with_trained_weights(model: Any, checkpoint: Path) -> Any:
    """Load a checkpoint into `model` in place, and return it. With LoRA, return PEFT's wrapper, as TRL does."""
    if (checkpoint / ADAPTER_CONFIG).is_file():
        from peft import PeftModel, set_peft_model_state_dict

        if not has_adapter(model):
            return PeftModel.from_pretrained(model, checkpoint, torch_device="cpu")
        set_peft_model_state_dict(model, load_file(checkpoint / ADAPTER_FILE), model.active_adapter)
        return model
    masters, own = checkpoint / TRAINING_STATE / MASTER, _by_spec_name(model)
    # The checkpoint's own bfloat16 rounds small updates away.
    for stored in tensors_in(masters) if masters.is_dir() else _weight_files(checkpoint).tensors.values():
        own[stored.name].copy_(_read(stored))
    return model


def holds(model: Any, checkpoint: Path) -> bool:
    """Return whether the model's trained weights are the checkpoint's, in the coarser of their two dtypes."""
    if has_adapter(model) != (checkpoint / ADAPTER_FILE).is_file():
        return False
    if has_adapter(model):
        own, stored = _adapter_tensors(model), iter(load_file(checkpoint / ADAPTER_FILE).items())
    else:
        own, files = _by_spec_name(model), _weight_files(checkpoint)
        stored = ((name, _read(each)) for name, each in {**files.tensors, **files.constants}.items())
    return all(
        name in own and torch.equal(own[name].to("cpu", tensor.dtype).to(own[name].dtype), tensor.to(own[name].dtype))
        for name, tensor in stored
    )


def _check_adapter(model: Any) -> None:
    """Raise UserError unless the PeftModel has one active, plain LoRA adapter, and trains exactly that."""
    with TemporaryDirectory() as folder:
        model.active_peft_config.save_pretrained(folder)
        try:
            AdapterFolder.at(Path(folder))
        except UserError as error:
            raise UserError(str(error).replace(f"{folder}/", "The model's ")) from error
    status = model.get_model_status()
    if status.active_adapters != [model.active_adapter] or status.merged_adapters or status.enabled is not True:
        raise UserError(
            "The model needs exactly one active adapter that is not merged. Call set_adapter() or unmerge_adapter()."
        )
    for name, value in model.named_parameters():
        is_adapter = ".lora_" in name and f".{model.active_adapter}." in name
        if is_adapter and not value.requires_grad:
            raise UserError("The model's adapter is frozen. Load it with PeftModel.from_pretrained(is_trainable=True).")
        if value.requires_grad and not is_adapter:
            raise UserError(
                f"The model's {name} is trainable, and only its adapter can be trained. Freeze that weight."
            )


def _base(model: Any) -> PreTrainedModel:
    return model.get_base_model() if has_adapter(model) else model


def _output_dir(settings: Settings) -> Path:
    return Path(str(settings.output.output_dir)).expanduser().resolve()


def _dtype(settings: Settings) -> torch.dtype:
    return torch.bfloat16 if settings.model.torch_dtype == "bfloat16" else torch.float32


def _save_base(model: PreTrainedModel, tokenizer: Any, folder: Path) -> None:
    model.save_pretrained(folder, state_dict=_base_tensors(model))
    tokenizer.save_pretrained(folder)


def _save_adapter(model: Any, folder: Path) -> None:
    """Save the active adapter. PEFT's own method would put it in a subfolder unless its name is "default"."""
    model.active_peft_config.save_pretrained(folder)
    save_file({name: tensor.contiguous() for name, tensor in _adapter_tensors(model).items()}, folder / ADAPTER_FILE)


def _adapter_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Return the active adapter's factors, without those in a vision tower, which only the object keeps."""
    from peft import get_peft_model_state_dict

    tower = describe(_base(model).config).carried
    tensors = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    return {name: tensor for name, tensor in tensors.items() if not name.removeprefix(PEFT_PREFIX).startswith(tower)}


def _base_tensors(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Return the model's state without the layers that PEFT has put into it."""
    tensors = model.state_dict().items()
    return {name.replace(".base_layer", ""): tensor for name, tensor in tensors if ".lora_" not in name}


def _stored_name(model: PreTrainedModel, dtype: torch.dtype) -> str | None:
    """Return the name that the model was loaded from, if those files still equal it."""
    return model.name_or_path if model.name_or_path and _is_stored_as(model.name_or_path, model, dtype) else None


def _is_stored_as(name: str, model: PreTrainedModel, dtype: torch.dtype) -> bool:
    """Return whether training from these files in `dtype` would equal training from the loaded model."""
    try:
        source = ModelSource.open(name)
        if _comparable(read_config(source.folder).to_dict()) != _comparable(model.config.to_dict()):
            return False
        tokenizer, listed = source.load_tokenizer(), model.generation_config.eos_token_id
        stop_ids = {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None}
        source.fetch_weights()
        files, own = _weight_files(source.folder), _by_spec_name(model)
    except UserError:
        return False
    return stop_ids == set(source.stop_ids(tokenizer)) and all(
        key in own and torch.equal(_read(tensor).to(precision), own[key].to(precision))
        for stored, precision in ((files.constants, torch.float32), (files.tensors, dtype))
        for key, tensor in stored.items()
    )


def _weight_files(folder: Path) -> WeightFiles:
    return WeightFiles.open(folder, describe(read_config(folder)))


def _read(stored: StoredTensor) -> torch.Tensor:
    return stored[(slice(None),)]


def _by_spec_name(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Return views of the model's weights, with the names and shapes that its `ModelSpec` gives them."""
    layout = transformers_layout(describe(model.config), 1)
    own = {
        name.replace(LANGUAGE_MODEL, "model.", 1): tensor[:, 0] if name.endswith(CONV_WEIGHT) else tensor
        for name, tensor in _base_tensors(model).items()
    }
    return own | {
        name: own[shard.local_name].flatten(0, 1)[shard.locate(shard.box).index]
        for name, (shard,) in layout.shards.items()
        if shard.local_name != name
    }


def _comparable(config: Any) -> Any:
    """Return a config's values without the ignored keys. A vision-language config has a config for each part."""
    if not isinstance(config, dict):
        return config
    return {key: _comparable(value) for key, value in config.items() if key not in IGNORED_CONFIG_KEYS}
