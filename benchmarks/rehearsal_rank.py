"""Rank 0 of a job whose other ranks don't exist."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.core.optimizer.optimizer import ChainedOptimizer
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.rehearsal_cases import Case
from benchmarks.rehearsal_fakes import fake_gpu
from hybrid_grpo.distributed.world import World
from hybrid_grpo.models.fp8 import FP8, SCALES
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.parallel.optimizer import Optimizer
from hybrid_grpo.parallel.train_engine import TrainEngine
from hybrid_grpo.planning.hardware import GIB
from hybrid_grpo.resharding.initial_weights import InitialWeights, StoredModel
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.safetensors_io import WeightFiles

LEARNING_RATE = 1e-5


class LoneWorld(World):
    def gather[T](self, value: T) -> list[T]:
        return [value] * self.size


class RandomFiles(WeightFiles):
    """Takes the place of a checkpoint's files."""

    @torch.no_grad()
    def load_into(self, weights: Weights, world: World, bucket_bytes: int) -> None:
        for name, tensor in weights.tensors.items():
            if tensor.dtype == FP8:
                tensor.view(torch.uint8).random_(0x7F)  # the next value is NaN
            elif name.endswith(SCALES):
                tensor.fill_(1e-6)
            else:
                tensor.normal_(float("norm" in name), 0.02)


class CudaMeter:
    def take_peak(self) -> int:
        """Return the peak since the last call."""
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak


def random_origins(source: ModelSource) -> InitialWeights:
    return InitialWeights(StoredModel(source, RandomFiles.of({})))


def rehearse(case: Case, fake: bool) -> dict[str, Any]:
    """Measure the second step, since the first has no Adam state yet. Call it in a process of its own."""
    settings, batch = case.plan().settings.changed(loss_backend="triton"), case.batch()
    with (
        lone_world(case.ranks, on_gpu=not fake) as world,
        fake_gpu(case) if fake else nullcontext(CudaMeter()) as meter,
    ):
        train_engine = TrainEngine(world, settings, random_origins(case.source()), keep_weights_on_gpu=True)
        measured = {"start-up": meter.take_peak()}
        if fake:  # slow, and with no kernels to compile
            train_engine.policy.optimizer.zero_grad()
            train_engine.policy.optimizer.step(LEARNING_RATE, loss=0.0)
        else:
            train_engine.policy.train_step(batch, LEARNING_RATE)
        train_engine.offload()
        train_engine.onload()
        meter.take_peak()
        started = time.perf_counter()
        update = train_engine.policy.train_step(batch, LEARNING_RATE)
        measured["training"] = meter.take_peak()
        seconds = time.perf_counter() - started
    result = {
        "measured_gib": {name: size / GIB for name, size in measured.items()},
        "planned_gib": case.planned_gib(),
        "step_seconds": None if fake else seconds,
    }
    # A loss of NaN fails nothing, but such arithmetic draws less power, and so may flatter the time.
    return result if fake else result | _gpu_figures() | {"loss_is_finite": math.isfinite(update.metrics["loss"])}


def _gpu_figures() -> dict[str, float]:
    """Measure the gaps in torch's allocator and the memory outside it, without NCCL and vLLM."""
    free, total = torch.cuda.mem_get_info()
    reserved = torch.cuda.memory_reserved()
    return {"reserved_gib": reserved / GIB, "outside_torch_gib": (total - free - reserved) / GIB}


@contextmanager
def lone_world(size: int, on_gpu: bool) -> Iterator[World]:
    """A fake collective may leave its output unwritten, so the loss and the gradient's norm are ignored."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    norm, step, new_group = ChainedOptimizer.get_grad_norm, Optimizer.step, dist.new_group

    def fake_group(ranks: list[int] | None = None, **options: Any) -> dist.ProcessGroup:
        return new_group(ranks)  # Megatron asks for gloo copies of its DP groups, which would look for the peers

    def gather_objects(into: list[Any], value: Any, group: Any = None) -> None:
        into[:] = [value] * len(into)

    with (
        patch.object(dist, "new_group", fake_group),
        patch.object(dist, "all_gather_object", gather_objects),
        patch.object(ChainedOptimizer, "get_grad_norm", lambda optimizer: (norm(optimizer), 1.0)[1]),
        patch.object(Optimizer, "step", lambda optimizer, rate, loss: step(optimizer, rate, 0.0)),
    ):
        yield LoneWorld(0, size, size, torch.device("cuda", 0) if on_gpu else torch.device("cpu"), dist.group.WORLD)
