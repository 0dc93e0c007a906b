"""Measures what checksums add to writing and to loading a checkpoint's tensors.

    python benchmarks/checksums.py [--folder DIR] [--gib 0.25] [--ranks 1] [--repeats 40]

The ranks hold float32 state in equal parts, as the distributed optimizer does. Each repeat saves and loads it with and
without checksums, in alternating order. A save includes the flush to the disk. A load is timed with the files evicted
from the page cache, as after a requeue, and again with them cached. The fastest repeats are compared, because other
work on the machine only ever adds time. The exit status is 1 if checksums add 10% to a save or to a load from the disk.
"""

import argparse
import json
import os
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from hybrid_grpo.checkpoint.folder import Manifest
from hybrid_grpo.checkpoint.load import read_files
from hybrid_grpo.checkpoint.write import TensorFiles
from hybrid_grpo.distributed.launch import one_thread_until_fork, start_ranks
from hybrid_grpo.distributed.node import Node
from hybrid_grpo.distributed.world import World
from hybrid_grpo.files import publish
from hybrid_grpo.resharding import safetensors_io
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import unsharded_layout
from hybrid_grpo.resharding.safetensors_io import WeightFiles, tensors_in

SHAPE = (2048, 4096)  # 32 MiB
BUCKET_BYTES = 256 * 2**20
LIMIT = 0.1
WITH, WITHOUT, OWN_SLICES = "with checksums", "without", "without, each rank reading its own slices"


class NoChecksum:
    """Replaces the hash in a save without checksums."""

    def __init__(self, data: bytes) -> None: ...

    def update(self, data: bytes) -> None: ...

    def hexdigest(self) -> str:
        return "none"


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(world: World, scratch: Path, gib: float, repeats: int) -> None:
    """Write each task's wall and CPU seconds, by method and repeat, to a file in `scratch`."""
    shapes = {f"tensor.{index}": SHAPE for index in range(round(gib * 32))}
    layout = unsharded_layout(shapes, {rank: list(shapes)[rank :: world.size] for rank in range(world.size)})
    tensors = {name: torch.rand(SHAPE, device=world.device) for name in layout.local_shapes[world.rank]}
    weights, staging, folder = Weights(layout, world.rank, tensors), scratch / "staging", scratch / "checkpoint"
    times: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))

    @contextmanager
    def timed(task: str, method: str) -> Iterator[None]:
        world.barrier()
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        cpu = sum(world.gather(time.process_time() - cpu))
        times[task][method].append((time.perf_counter() - wall, cpu))

    def save(method: str) -> dict[Path, str]:
        if world.is_main:
            shutil.rmtree(folder, ignore_errors=True)
            staging.mkdir()
        hashing = nullcontext() if method == WITH else patch.object(safetensors_io, "xxh3_128", NoChecksum)
        with hashing, timed("save", method):
            files = TensorFiles.of_model(staging, weights, int(gib * 2**30) // world.size)
            checksums = files.write(world, BUCKET_BYTES)
            if world.is_main:
                Manifest.of(staging, 1, checksums).write(staging)
                publish(staging, folder)
        return {folder / path.name: checksum for path, checksum in checksums.items()}

    def load(method: str, checksums: dict[Path, str]) -> None:
        stored = [*tensors_in(folder)]
        if method == OWN_SLICES:  # as a model's weights are loaded
            WeightFiles.of({tensor.name: tensor for tensor in stored}).load_into(weights, world, BUCKET_BYTES)
        else:
            read_files(stored, checksums if method == WITH else {}, [weights], world, BUCKET_BYTES)

    for repeat in range(repeats):
        order = 1 if repeat % 2 else -1
        checksums = {method: save(method) for method in (WITH, WITHOUT)[::order]}[WITH]
        for method in (WITH, WITHOUT, OWN_SLICES)[::order]:
            evict(folder)
            for task in ("load from the disk", "load from the page cache"):
                with timed(task, method):
                    load(method, checksums)
    if world.is_main:
        (scratch / "times.json").write_text(json.dumps(times))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--gib", type=float, default=0.25)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=40)
    flags = parser.parse_args()
    one_thread_until_fork()
    with TemporaryDirectory(dir=flags.folder) as scratch:
        start_ranks(Node(flags.ranks), measure, Path(scratch), flags.gib, flags.repeats)
        times = json.loads((Path(scratch) / "times.json").read_text())
    added = {}
    for task, methods in times.items():
        print(task)
        fastest = {method: [*map(min, zip(*runs, strict=True))] for method, runs in methods.items()}
        for method, (wall, cpu) in fastest.items():
            usual = median(seconds for seconds, _ in methods[method])
            print(f"  {method:42} {wall:.3f} s (median {usual:.3f}), CPU {cpu:.3f} s")
        added[task], cpu = (ours / base - 1 for ours, base in zip(fastest[WITH], fastest[WITHOUT], strict=True))
        print(f"  checksums add {added[task]:.1%} to the time, and {cpu:.1%} to the CPU time")
    return int(max(added["save"], added["load from the disk"]) >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
