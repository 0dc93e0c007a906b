"""A checkpoint's files other than its weights."""

import json
import shutil
from pathlib import Path

from hybrid_grpo.models.config import read_json_object
from hybrid_grpo.models.source import METADATA_FILES

MANIFEST = "hybrid_grpo.json"
FORMAT_VERSION = 1
DTYPE_KEYS = ("dtype", "torch_dtype")


def write_metadata(folder: Path, source: Path, step: int, dtype_name: str) -> None:
    """The source's files are copied as they are, so whatever read the source reads the checkpoint alike."""
    for path in {path for pattern in METADATA_FILES for path in source.glob(pattern) if path.is_file()}:
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    # The exception: loaders cast to the config's dtype, and bfloat16 would round away most of a float32 run's update.
    config = read_json_object(folder / "config.json")
    if stale := [key for key in DTYPE_KEYS if config.get(key) not in (None, dtype_name)]:
        _write_json(folder / "config.json", config | dict.fromkeys(stale, dtype_name))
    _write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "step": step, "contents": ["weights"]})


def _write_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
