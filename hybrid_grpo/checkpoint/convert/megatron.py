"""Reads and writes Megatron-LM's checkpoint folder, with the keys under which Megatron-Core saves a GPTModel."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from hybrid_grpo.checkpoint.convert.source import RANK, WeightSource
from hybrid_grpo.checkpoint.convert.torch_dist import INDEX, ChunkedTensor, Writer, read_index
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.mixers import GatedDeltaNet
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.parallel.megatron_names import FUSED_NORMS, megatron_layout
from hybrid_grpo.resharding.layout import EVERY_RANK, Box, describe_difference

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"  # in place of an iteration: Megatron-LM then looks for no optimizer or generator state
BACKEND = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
COMMON_STATE = {"checkpoint_version": 3.0, "iteration": 0}  # with no version, Megatron-LM would reorder the QKV rows
VOCAB_MULTIPLE = 128  # Megatron-LM's default. A model with other padding loads it too
CHUNK_BYTES = 2**26  # a rank that loads a part of a chunk reads all of it
STACKS = "decoder.layers.", "mlp.experts.experts."  # in a parameter's name, a number follows each
NUMBER = re.compile(r"\.(\d+)(?=\.)")
NOT_A_WEIGHT = re.compile(r"\b(optimizer|rng_state|rerun_state_machine_state|_extra_state)\b")


def find_checkpoint(folder: Path) -> Path | None:
    """Return the iteration's folder that `folder` is or points to, or None if it is not a Megatron checkpoint."""
    if (folder / TRACKER).is_file():
        latest = (folder / TRACKER).read_text(encoding="utf-8", errors="replace").strip()
        iteration = folder / (f"iter_{int(latest):07d}" if latest.isdecimal() else RELEASE)
        if not (latest.isdecimal() or latest == RELEASE) or not iteration.is_dir():
            raise UserError(f"{folder / TRACKER} says {latest!r}, which is no checkpoint there. Give an iter_ folder.")
        folder = iteration
    elif not any(any(folder.glob(pattern)) for pattern in (INDEX, "*.distcp", "mp_rank_*")):
        return None
    if any(folder.glob("mp_rank_*")):
        raise UserError(f"{folder} is in Megatron's legacy format. Save it again with --ckpt-format torch_dist.")
    return folder


def check_stock_layout(spec: ModelSpec) -> None:
    """Raise a UserError if the model has tensors whose place in a Megatron checkpoint is not implemented."""
    layers = spec.distinct_layers
    lacking = {
        "a vision tower": spec.is_multimodal,
        "linear attention": any(isinstance(layer.mixer, GatedDeltaNet) for layer in layers),
        "gated attention": any(getattr(layer.mixer, "gated", False) for layer in layers),
        "norms after its attention and MLP": any(layer.output_norm for layer in layers),
        "projections that its files fuse": any(getattr(layer.mixer, "fused_in_files", False) for layer in layers),
        "shared experts": bool(spec.experts and spec.experts.shared),
    }
    if found := [feature for feature, has in lacking.items() if has]:
        raise UserError(
            f"Megatron's format is not supported for a model with {found[0]}. Keep it in the Hugging Face format, "
            "which `hybrid-grpo train` loads on any layout."
        )


def read_megatron(folder: Path, spec: ModelSpec) -> tuple[WeightSource, int]:
    """Check the checkpoint against the spec, and return its weights and the size of its padded vocabulary."""
    check_stock_layout(spec)
    saved = {key: tensor for key, tensor in read_index(folder).items() if not NOT_A_WEIGHT.search(key)}
    found = _join_gate_and_up(_rename_to_parameters(saved))
    embedding = found.get(spec.tensors[0].megatron_name)
    vocab_rows = max(embedding.shape[0] if embedding else 0, spec.vocab)
    layout = megatron_layout(spec, vocab_rows, EVERY_RANK)
    if difference := describe_difference(layout.local_shapes[EVERY_RANK], {k: t.shape for k, t in found.items()}):
        raise UserError(
            f"The weights in {folder} don't match the model's config.json: {difference}. "
            "Give --model the Hugging Face model that this checkpoint was trained from."
        )
    for name, tensor in found.items():
        tensor.check(name, folder)
    dtypes = {tensor.name: found[tensor.megatron_name].dtype for tensor in spec.tensors}
    return WeightSource(layout, _LastTensorCache(found), dtypes), vocab_rows


def write_megatron(folder: Path, source: WeightSource, spec: ModelSpec) -> None:
    """Write the weights as a Megatron-LM release checkpoint in the torch_dist format."""
    if len({tuple(layer.tensors(spec.hidden)) for layer in spec.distinct_layers}) > 1:
        raise UserError("--to megatron stacks all layers in one tensor, and this model's layers differ. Use --to hf.")
    (folder / RELEASE).mkdir()
    writer = Writer(folder / RELEASE)
    layout = megatron_layout(spec, -(-spec.vocab // VOCAB_MULTIPLE) * VOCAB_MULTIPLE, RANK)
    for name, tensor in source.stream(layout):
        _write_parameter(writer, name, tensor, spec)
    # Megatron names an object for its offset and the shape of its grid, and saves it in a list.
    writer.add_object("common_state/shard_0_1", [COMMON_STATE])
    writer.finish()
    (folder / RELEASE / "metadata.json").write_text(json.dumps(BACKEND), encoding="utf-8")
    (folder / TRACKER).write_text(RELEASE, encoding="utf-8")


def _write_parameter(writer: Writer, name: str, tensor: torch.Tensor, spec: ModelSpec) -> None:
    """Write a parameter. That of a layer is one slice of a tensor that stacks all layers, and all their experts."""
    key, place = NUMBER.sub("", name), tuple(map(int, NUMBER.findall(name)))
    grid = (len(spec.layers), spec.experts.count if spec.experts else 0)[: len(place)]
    if ".linear_" in key and tensor.dim() == 2:  # a linear layer asks for its FP8 state even where it has none
        shard = "_".join(".".join(map(str, numbers)) for numbers in (place, grid))
        writer.add_object(f"{key.removesuffix('weight')}_extra_state/shard_{shard}", [None])
    keys = [key]
    for module, saved in FUSED_NORMS.items():
        if module in key:
            # The local spec saves these under Transformer Engine's names. That has no linear layer before experts.
            keys = [key.replace(module, saved)]
            if spec.experts and saved.startswith("mlp."):
                keys.append(key)
    rows = max(CHUNK_BYTES // tensor[0].nbytes, 1)
    for key, row in product(keys, range(0, len(tensor), rows)):
        start = (*place, row, *[0] * (tensor.dim() - 1))
        writer.add_chunk(key, (*grid, *tensor.shape), start, tensor[row : row + rows][(None,) * len(place)])


def _rename_to_parameters(saved: Mapping[str, ChunkedTensor]) -> dict[str, ChunkedTensor]:
    """Return the tensors by parameter name, whether layers and experts were saved stacked or one by one."""
    found = {}
    for key, tensor in saved.items():
        for module, saved_name in FUSED_NORMS.items():
            key = key.replace(saved_name, module)
        found[key] = tensor
    for prefix in STACKS:
        found = dict(pair for key, tensor in found.items() for pair in _unstack(key, tensor, prefix))
    return found


def _unstack(key: str, tensor: ChunkedTensor, prefix: str) -> Iterator[tuple[str, ChunkedTensor]]:
    """Yield the tensor's slices along its first index, unless a number already follows `prefix` in the key."""
    start, _, rest = key.partition(prefix)
    if not rest or rest[0].isdecimal():
        yield key, tensor
        return
    chunks = defaultdict(list)
    for chunk in tensor.chunks:
        chunks[chunk.box.start[0]].append(replace(chunk, box=Box(chunk.box.start[1:], chunk.box.size[1:])))
    for number in range(tensor.shape[0]):
        yield f"{start}{prefix}{number}.{rest}", ChunkedTensor(tensor.shape[1:], tensor.dtype, tuple(chunks[number]))


def _join_gate_and_up(found: dict[str, ChunkedTensor]) -> dict[str, ChunkedTensor]:
    """Join the gate and up projections, which Megatron saves separately with `singleton_local_shards`."""
    for name in [key.removesuffix("_w") for key in found if key.endswith("_w") and f"{key[:-2]}_v" in found]:
        gate, up = found.pop(f"{name}_w"), found.pop(f"{name}_v")
        below = tuple(replace(chunk, box=chunk.box.along(0, gate.shape[0], chunk.box.size[0])) for chunk in up.chunks)
        found[name] = ChunkedTensor((gate.shape[0] + up.shape[0], *gate.shape[1:]), gate.dtype, gate.chunks + below)
    return found


class _LastTensorCache(dict[str, torch.Tensor]):
    """Keeps the parameter that was last read. A chunk can only be read in full, and is sliced many times."""

    def __init__(self, stored: Mapping[str, ChunkedTensor]) -> None:
        self._stored = stored

    def __missing__(self, name: str) -> torch.Tensor:
        self.clear()
        return self.setdefault(name, self._stored[name].read())
