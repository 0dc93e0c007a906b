"""One conversion: find out what the source is, check all of it, then write the target."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from hybrid_grpo.checkpoint.convert.megatron import TRACKER, find_checkpoint, read_megatron, write_megatron
from hybrid_grpo.checkpoint.convert.merge import Rounding, merged
from hybrid_grpo.checkpoint.convert.stream import RANK, Source
from hybrid_grpo.checkpoint.convert.target import check_unused, drafting
from hybrid_grpo.checkpoint.manifest import MANIFEST, Manifest, saved_commit
from hybrid_grpo.checkpoint.metadata import copy_metadata
from hybrid_grpo.checkpoint.shelf import checkpoints_in
from hybrid_grpo.config.convert import ConvertSettings
from hybrid_grpo.models.architecture import EMBEDDING
from hybrid_grpo.models.config import read_json_object
from hybrid_grpo.models.hub import Snapshot, is_hub_id
from hybrid_grpo.models.source import ModelSource, local_folder
from hybrid_grpo.resharding.adapter_files import ADAPTER_CONFIG, ADAPTER_FILE, AdapterFolder
from hybrid_grpo.resharding.file_writer import FILE_BYTES, FileWriter, model_files, write_index
from hybrid_grpo.resharding.files import WeightFiles, stored_tensors
from hybrid_grpo.resharding.layout import Shape
from hybrid_grpo.resharding.model_layouts import whole_layout
from hybrid_grpo.resharding.origins import StoredModel
from hybrid_grpo.runtime.errors import UserError

CONFIGS = ("config.json", "generation_config.json")
DTYPE_KEYS = ("dtype", "torch_dtype")


@dataclass(frozen=True)
class Input:
    """A whole model, checked and not yet read."""

    model: ModelSource
    weights: Source
    tokenizer_folder: Path
    notes: tuple[str, ...] = ()
    rounding: Rounding | None = None


def convert(settings: ConvertSettings) -> list[str]:
    """Returns what there is to tell the user."""
    target = Path(settings.dst).expanduser().resolve()
    check_unused(target)
    dtype = getattr(torch, settings.torch_dtype) if settings.torch_dtype else None
    folder = _source_folder(settings.src)
    if (folder / MANIFEST).exists():
        Manifest.read(folder)  # refuses a newer format
    adapter = AdapterFolder.at(folder)
    if adapter and not settings.merge_lora:
        _check_adapter_flags(settings)
        _strip_adapter(adapter, target, dtype)
        return [f"Wrote {target}: the adapter alone. --merge_lora true would add it to its base model."]
    found = _merge(adapter, settings.model, dtype) if adapter else _whole_model(folder, settings, dtype)
    weights, dtype = found.weights, found.weights.dtypes[EMBEDDING]
    dtype_name = str(dtype).removeprefix("torch.")
    with drafting(target, weights.total_bytes) as draft:
        _write_metadata(draft, found, dtype_name)
        if settings.to == "megatron":
            write_megatron(draft, weights, found.model.architecture)
        else:
            files = model_files(weights.layout.shapes, dtype, FILE_BYTES)
            _write_safetensors(draft, weights, files)
            write_index(draft, files, weights.dtypes)
    notes = [*found.notes, *([found.rounding.report(dtype_name)] if found.rounding else [])]
    if not any(target.glob("tokenizer*")):
        notes.append(f"{found.tokenizer_folder} has no tokenizer, so the output has none.")
    return [f"Wrote {target}: {weights.total_bytes / 2**20:,.1f} MiB of {dtype_name} weights.", *notes]


def _source_folder(name: str) -> Path:
    with _blaming("SRC"):
        folder = local_folder(name, first_of=("config.json", ADAPTER_CONFIG))
        if is_hub_id(name):
            snapshot = Snapshot(name, folder, "SRC")
            snapshot.fetch_if_present([MANIFEST, ADAPTER_CONFIG])
            if (folder / ADAPTER_CONFIG).is_file():
                snapshot.fetch([ADAPTER_FILE])
        return folder


def _whole_model(folder: Path, settings: ConvertSettings, dtype: torch.dtype | None) -> Input:
    if settings.merge_lora:
        raise UserError(
            f"--merge_lora: {settings.src} has no {ADAPTER_CONFIG}. Give the adapter's folder as SRC, or drop the flag."
        )
    if iteration := find_checkpoint(folder):
        model = _model_of(iteration, settings.model)
        weights, rows = read_megatron(iteration, model.architecture)
        note = f"Read {iteration}, and kept {model.architecture.dims.vocab:,} of its vocabulary's {rows:,} rows."
        return Input(model, weights.cast(dtype), model.folder, (note,))
    if settings.model:
        raise UserError(f"--model is for a Megatron checkpoint or a merge, and {settings.src} is neither. Drop it.")
    saved = checkpoints_in(folder)
    if saved and not (folder / "config.json").exists():
        raise UserError(f"SRC: {folder} is a run's folder. Give one of its checkpoints, such as {saved[max(saved)]}.")
    with _blaming("SRC"):
        model = ModelSource.open(settings.src)
        return Input(model, _hf_weights(model).cast(dtype), model.folder)


def _model_of(iteration: Path, name: str | None) -> ModelSource:
    """The Hugging Face model that a Megatron checkpoint is. We leave its files beside the tracker."""
    if name:
        return ModelSource.open(name)
    for folder in [iteration, *[iteration.parent] * (iteration.parent / TRACKER).is_file()]:
        if (folder / "config.json").is_file():
            with _blaming("SRC"):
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
    with _blaming("--model" if base else f"The base model in {adapter.path / ADAPTER_CONFIG} (--model replaces it)"):
        name = base or adapter.base_model
        model = ModelSource.open(name, saved_commit(adapter.path, name))
        lora, factors = adapter.open(model.architecture)
        weights = _hf_weights(model).cast(dtype)
    rounding = Rounding()
    tokenizer_folder = adapter.path if any(adapter.path.glob("tokenizer*")) else model.folder
    note = f"Merged {len(lora.modules)} projections of rank {lora.rank} into {model.name}."
    return Input(model, merged(weights, lora, factors, rounding), tokenizer_folder, (note,), rounding)


def _hf_weights(model: ModelSource) -> Source:
    return Source.of(StoredModel.open(model).files)


def _check_adapter_flags(settings: ConvertSettings) -> None:
    if settings.to == "megatron" or settings.model:
        flag = "--model" if settings.model else "--to megatron"
        raise UserError(f"{settings.src} is a LoRA adapter, so {flag} needs --merge_lora true.")


def _strip_adapter(adapter: AdapterFolder, target: Path, dtype: torch.dtype | None) -> None:
    stored = {tensor.name: tensor for tensor in stored_tensors(adapter.path / ADAPTER_FILE)}
    weights = Source.of(WeightFiles.of(stored)).cast(dtype)
    with drafting(target, weights.total_bytes) as draft:
        copy_metadata(adapter.path, draft)
        shutil.copyfile(adapter.path / ADAPTER_CONFIG, draft / ADAPTER_CONFIG)
        _write_safetensors(draft, weights, {ADAPTER_FILE: dict(weights.layout.shapes)})


def _write_safetensors(folder: Path, weights: Source, files: dict[str, dict[str, Shape]]) -> None:
    writers: dict[str, FileWriter] = {}
    for file, shapes in files.items():
        writers |= dict.fromkeys(shapes, FileWriter(folder / file, shapes, weights.dtypes))
    for name, tensor in weights.stream(whole_layout(weights.layout.shapes, {RANK: writers})):
        writers[name].append(name, tensor)


def _write_metadata(folder: Path, found: Input, dtype_name: str) -> None:
    """Copies, but for a config that names another dtype: loaders would cast the weights back to that."""
    copy_metadata(found.tokenizer_folder, folder, leave_out=CONFIGS)
    for name in CONFIGS:
        if (found.model.folder / name).is_file():
            shutil.copyfile(found.model.folder / name, folder / name)
    config = read_json_object(folder / "config.json")
    if stale := [key for key in DTYPE_KEYS if config.get(key) not in (None, dtype_name)]:
        text = json.dumps(config | dict.fromkeys(stale, dtype_name), indent=2)
        (folder / "config.json").write_text(text + "\n", encoding="utf-8")


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    """The readers of a model blame --model, which here is seldom where its name came from."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("--model:", f"{culprit}:", 1)) from error
