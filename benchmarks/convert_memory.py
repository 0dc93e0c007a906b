"""Peak memory of each kind of conversion, for a model and for one with ten times its weights.

    python benchmarks/convert_memory.py [--hidden 1024] [--vocab 16000] [--layers 2]

Both have the same width, so the same largest tensor. Exits with 1 if a peak grows by over 5% of the added weights.
"""

import argparse
import json
import multiprocessing
import os
import re
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import Qwen2Config

from hybrid_grpo.checkpoint.convert.conversion import convert
from hybrid_grpo.config.commands import ConvertSettings
from hybrid_grpo.models.config import SINGLE_FILE, describe
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.spec import TensorTable, parameter_count
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes
from hybrid_grpo.resharding.peft_io import ADAPTER_FILE, write_adapter_config
from hybrid_grpo.resharding.safetensors_io import FileWriter

GROWTH, LIMIT = 10, 0.05
CONVERSIONS = {
    "to megatron": {"src": "model", "dst": "megatron", "to": "megatron"},
    "to hf": {"src": "megatron", "dst": "out"},
    "merge": {"src": "adapter", "dst": "out", "merge_lora": True},
    "strip": {"src": "model", "dst": "out"},
}


def config_of(hidden: int, vocab: int, layers: int) -> Qwen2Config:
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "vocab_size": vocab, "num_hidden_layers": layers}
    return Qwen2Config(**sizes, num_attention_heads=16, num_key_value_heads=4, dtype="bfloat16")


def mib(config: Qwen2Config) -> float:
    return parameter_count(describe(config)) * torch.bfloat16.itemsize / 2**20


def write_random(path: Path, table: TensorTable) -> None:
    shapes = checkpoint_shapes(table)
    writer = FileWriter(path, shapes, dict.fromkeys(shapes, torch.bfloat16))
    for name, shape in shapes.items():
        writer.append(name, torch.rand(shape))


def write_inputs(folder: Path, config: Qwen2Config) -> None:
    spec = describe(config)
    config.save_pretrained(folder / "model")
    write_random(folder / "model" / SINGLE_FILE, spec)
    lora = Lora.on(spec, rank=16, alpha=32)
    (folder / "adapter").mkdir()
    write_adapter_config(folder / "adapter", lora, str(folder / "model"))
    write_random(folder / "adapter" / ADAPTER_FILE, lora)


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(folder: Path, flags: dict) -> dict[str, float]:
    """Return the peak of resident memory, mapped files included, above what the imports take."""
    os.chdir(folder)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident_mib("VmRSS"), time.process_time()
    convert(ConvertSettings(**flags))
    return {"peak_mib": round(resident_mib("VmHWM") - before), "cpu_s": round(time.process_time() - start, 1)}


def compare(hidden: int, vocab: int, layers: int) -> list[dict]:
    """Measure each job in a fresh fork. Call this from a process that has computed nothing."""
    small = large = config_of(hidden, vocab, layers)
    while mib(large) < GROWTH * mib(small):
        large = config_of(hidden, vocab, large.num_hidden_layers + 1)
    results = []
    for config in (small, large):
        with TemporaryDirectory() as scratch:
            in_a_fork(write_inputs, Path(scratch), config)
            results.append({"model_mib": round(mib(config)), "layers": config.num_hidden_layers})
            for name, flags in CONVERSIONS.items():
                results[-1][name] = in_a_fork(measure, Path(scratch), flags)
                shutil.rmtree(Path(scratch) / "out", ignore_errors=True)
    return results


def in_a_fork(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"hidden": 1024, "vocab": 16000, "layers": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    small, large = compare(**vars(parser.parse_args()))
    print(json.dumps(small), json.dumps(large), sep="\n")
    allowed = LIMIT * (large["model_mib"] - small["model_mib"])
    return any(large[name]["peak_mib"] - small[name]["peak_mib"] > allowed for name in CONVERSIONS)


if __name__ == "__main__":
    sys.exit(main())
