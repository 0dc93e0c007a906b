"""Runs one conversion: finds out what the source is, checks all of it, and then writes the target."""

import errno
import glob
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex

import torch

from hybrid_grpo.checkpoint.convert.megatron import (
    TRACKER,
    check_stock_layout,
    find_checkpoint,
    read_megatron,
    write_megatron,
)
from hybrid_grpo.checkpoint.convert.source import RANK, Rounding, WeightSource, merged
from hybrid_grpo.checkpoint.folder import MANIFEST, Manifest, checkpoints_in, saved_commit
from hybrid_grpo.checkpoint.write import check_free_space, copy_metadata
from hybrid_grpo.config.commands import ConvertSettings
from hybrid_grpo.errors import UserError, show
from hybrid_grpo.files import publish, temporary_path
from hybrid_grpo.models.blocks import EMBEDDING
from hybrid_grpo.models.config import read_json_object
from hybrid_grpo.models.source import ModelSource, Snapshot, is_hub_id, local_folder
from hybrid_grpo.resharding.file_format import Places
from hybrid_grpo.resharding.initial_weights import StoredModel
from hybrid_grpo.resharding.layout import Shape
from hybrid_grpo.resharding.model_layouts import unsharded_layout
from hybrid_grpo.resharding.peft_io import ADAPTER_CONFIG, ADAPTER_FILE, AdapterFolder
from hybrid_grpo.resharding.safetensors_io import (
    FILE_BYTES,
    FileWriter,
    WeightFiles,
    finish_model,
    model_files,
    stored_tensors,
)

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
CONFIGS = ("config.json", "generation_config.json")
DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class Input:
    """A full model that is checked but not yet read."""

    model: ModelSource
    weights: WeightSource
    tokenizer_folder: Path
    notes: tuple[str, ...] = ()
    rounding: Rounding | None = None


def convert(settings: ConvertSettings) -> list[str]:
    """Run the conversion, and return the lines to show to the user."""
    target = Path(settings.dst).expanduser().resolve()
    check_unused(target)
    dtype = getattr(torch, settings.torch_dtype) if settings.torch_dtype else None
    folder = _open_source_folder(settings.src)
    if (folder / MANIFEST).exists():
        Manifest.read(folder)  # refuses a newer format
    adapter = AdapterFolder.at(folder)
    if adapter and not settings.merge_lora:
        _check_adapter_flags(settings)
        _export_adapter(adapter, target, dtype)
        return [f"Wrote {target}: the adapter alone. --merge_lora true would add it to its base model."]
    found = _merge(adapter, settings.model, dtype) if adapter else _open_full_model(folder, settings, dtype)
    weights, dtype = found.weights, found.weights.dtypes[EMBEDDING]
    dtype_name = str(dtype).removeprefix("torch.")
    if settings.to == "megatron":
        check_stock_layout(found.model.spec.unquantized)
    with atomic_folder(target, weights.total_bytes) as temporary:
        _write_metadata(temporary, found, dtype_name)
        if settings.to == "megatron":
            write_megatron(temporary, weights, found.model.spec.unquantized)
        else:
            places, carried = weights.files.places if weights.files else None, weights.carried()
            files = model_files(weights.layout.shapes, dtype, FILE_BYTES, places, alone=not carried)
            _write_safetensors(temporary, weights, files, places)
            finish_model(temporary, files, weights.dtypes, places, carried)
    notes = [*found.notes, *([found.rounding.report(dtype_name)] if found.rounding else [])]
    if not any(target.glob("tokenizer*")):
        notes.append(f"{found.tokenizer_folder} has no tokenizer, so the output has none.")
    return [f"Wrote {target}: {weights.total_bytes / 2**20:,.1f} MiB of {dtype_name} weights.", *notes]


def _open_source_folder(name: str) -> Path:
    with _attribute_errors_to("SRC"):
        folder = local_folder(name, first_of=("config.json", ADAPTER_CONFIG))
        if is_hub_id(name):
            snapshot = Snapshot(name, folder, "SRC")
            snapshot.fetch_if_present([MANIFEST, ADAPTER_CONFIG])
            if (folder / ADAPTER_CONFIG).is_file():
                snapshot.fetch([ADAPTER_FILE])
        return folder


def _open_full_model(folder: Path, settings: ConvertSettings, dtype: torch.dtype | None) -> Input:
    if settings.merge_lora:
        raise UserError(
            f"--merge_lora: {settings.src} has no {ADAPTER_CONFIG}. Give the adapter's folder as SRC, or drop the flag."
        )
    if iteration := find_checkpoint(folder):
        model = _open_model_of(iteration, settings.model)
        weights, rows = read_megatron(iteration, model.spec.unquantized)
        note = f"Read {iteration}, and kept {model.spec.vocab:,} of its vocabulary's {rows:,} rows."
        return Input(model, weights.cast(dtype), model.folder, (note,))
    if settings.model:
        raise UserError(f"--model is for a Megatron checkpoint or a merge, and {settings.src} is neither. Drop it.")
    saved = checkpoints_in(folder)
    if saved and not (folder / "config.json").exists():
        raise UserError(f"SRC: {folder} is a run's folder. Give one of its checkpoints, such as {saved[max(saved)]}.")
    with _attribute_errors_to("SRC"):
        model = ModelSource.open(settings.src)
        return Input(model, _open_hf_weights(model).cast(dtype), model.folder)


def _open_model_of(iteration: Path, name: str | None) -> ModelSource:
    """Open the Hugging Face model of a Megatron checkpoint: --model, or the files that `convert` saved with it."""
    if name:
        return ModelSource.open(name)
    folders = [iteration, iteration.parent] if (iteration.parent / TRACKER).is_file() else [iteration]
    for folder in folders:
        if (folder / "config.json").is_file():
            with _attribute_errors_to("SRC"):
                return ModelSource.open(str(folder))
    raise UserError(
        f"{iteration} has no config.json or tokenizer. Give --model the Hugging Face model that it was trained from; "
        "that model's weights are not needed."
    )


def _merge(adapter: AdapterFolder, base: str | None, dtype: torch.dtype | None) -> Input:
    if not base and (revision := adapter.config.get("revision")):
        raise UserError(
            f"{adapter.path} is for revision {revision} of its base. Download that, and give it to --model."
        )
    with _attribute_errors_to(
        "--model" if base else f"The base model in {adapter.path / ADAPTER_CONFIG} (--model replaces it)"
    ):
        name = base or adapter.base_model
        model = ModelSource.open(name, saved_commit(adapter.path, name))
        lora, factors = adapter.open(model.spec)
        weights = _open_hf_weights(model).cast(dtype)
    rounding = Rounding()
    tokenizer_folder = adapter.path if any(adapter.path.glob("tokenizer*")) else model.folder
    note = (
        f"It is a copy of {model.name} with the adapter's {len(lora.modules)} projections of rank {lora.rank} "
        "merged in. The base model and the adapter are unchanged."
    )
    return Input(model, merged(weights, lora, factors, rounding), tokenizer_folder, (note,), rounding)


def _open_hf_weights(model: ModelSource) -> WeightSource:
    weights = WeightSource.of(StoredModel.open(model).files)
    return weights.widened() if model.spec.quantization else weights


def _check_adapter_flags(settings: ConvertSettings) -> None:
    if settings.to == "megatron" or settings.model:
        flag = "--model" if settings.model else "--to megatron"
        raise UserError(f"{settings.src} is a LoRA adapter, so {flag} needs --merge_lora true.")


def _export_adapter(adapter: AdapterFolder, target: Path, dtype: torch.dtype | None) -> None:
    """Write the adapter alone, without the training state of its checkpoint."""
    stored = {tensor.name: tensor for tensor in stored_tensors(adapter.path / ADAPTER_FILE)}
    weights = WeightSource.of(WeightFiles.of(stored)).cast(dtype)
    with atomic_folder(target, weights.total_bytes) as temporary:
        copy_metadata(adapter.path, temporary)
        shutil.copyfile(adapter.path / ADAPTER_CONFIG, temporary / ADAPTER_CONFIG)
        _write_safetensors(temporary, weights, {ADAPTER_FILE: dict(weights.layout.shapes)})


def _write_safetensors(
    folder: Path, weights: WeightSource, files: dict[str, dict[str, Shape]], places: Places | None = None
) -> None:
    writers: dict[str, FileWriter] = {}
    for file, shapes in files.items():
        writers |= dict.fromkeys(shapes, FileWriter(folder / file, shapes, weights.dtypes, places))
    for name, tensor in weights.stream(unsharded_layout(weights.layout.shapes, {RANK: writers})):
        writers[name].append(name, tensor)


def _write_metadata(folder: Path, found: Input, dtype_name: str) -> None:
    """Copy the configs and the tokenizer. Update config.json's dtype, or loaders would cast the weights back."""
    copy_metadata(found.tokenizer_folder, folder, leave_out=CONFIGS)
    for name in CONFIGS:
        if (found.model.folder / name).is_file():
            shutil.copyfile(found.model.folder / name, folder / name)
    config = read_json_object(folder / "config.json")
    parts = config, config.get("text_config") or {}
    stale = [(part, key) for part in parts for key in DTYPE_KEYS if part.get(key) not in (None, dtype_name)]
    for part, key in stale:
        part[key] = dtype_name
    for part in parts:
        part.pop("quantization_config", None)
    if stale or found.model.spec.quantization:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


@contextmanager
def _attribute_errors_to(argument: str) -> Iterator[None]:
    """Make errors name `argument` in place of --model, which the model's readers assume."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("--model:", f"{argument}:", 1)) from error


def check_unused(folder: Path) -> None:
    """Raise a UserError unless the folder is missing or empty.

    A mount point is refused because a rename can't replace it, and the current folder because the shell would lose it.
    """
    with _explain_write_errors(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} already exists, and convert never overwrites. Give a new folder.")
        if folder.is_mount() or folder == Path.cwd():
            raise UserError(f"{folder} is a mount point or the current folder. Give a new folder inside it.")


@contextmanager
def atomic_folder(folder: Path, needed_bytes: int) -> Iterator[Path]:
    """Yield a temporary folder, and rename it to `folder` if the block succeeds.

    Each conversion has its own temporary folder, so of two with the same target, the first to finish wins.
    """
    prefix = f"{temporary_path(folder).name}-"
    temporary = folder.with_name(prefix + token_hex(4))
    with _explain_write_errors(folder):
        for other in folder.parent.glob(f"{glob.escape(prefix)}*"):
            show(f"{other} is another conversion's draft. Delete it if that one was killed.")
        temporary.mkdir(parents=True)
        try:
            check_free_space(temporary, needed_bytes)
            yield temporary
            check_unused(folder)
            publish(temporary, folder)  # a rename fails on a folder that has gained a file since
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


@contextmanager
def _explain_write_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Free some space, or write to another disk" if error.errno in NO_ROOM else "Check that path"
        raise UserError(f"Can't write {folder}: {error}. {fix}.") from error
