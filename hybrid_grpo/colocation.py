"""The trainer and the sampler on the same devices: start-up order, the change between them, and shutdown."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from math import ceil

import torch

from hybrid_grpo.algorithm.batching import prompts_per_step
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.head import FusedHead
from hybrid_grpo.parallel.model import PackedGPT
from hybrid_grpo.parallel.optimizer import Optimizer
from hybrid_grpo.parallel.policy import Policy
from hybrid_grpo.planning.kv_cache import kv_cache_bytes
from hybrid_grpo.resharding.executor import Transfer
from hybrid_grpo.resharding.files import WeightFiles
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.rollout.sampler import Sampler
from hybrid_grpo.runtime.memory import free_bytes
from hybrid_grpo.runtime.world import World


class Colocation:
    def __init__(self, world: World, settings: Settings, source: ModelSource, files: WeightFiles) -> None:
        if settings.sampler.use_vllm:
            from hybrid_grpo.rollout.vllm_engine import adopt_stream

            adopt_stream(world.device)
        # The trainer goes first: it owns the weights, and the sampler's cache is sized from what it leaves.
        self.policy = start_policy(world, settings, source, files)
        self._sampler = _start_sampler(world, settings, source, self.policy)
        self._world = world
        source_weights = self.policy.model.weights
        copies = plan(source_weights.layout, self._sampler.weights.layout)
        self._transfer = Transfer(copies, world, source_weights.dtype, settings.sampler.bucket_bytes)
        self._synced_version: int | None = None

    def sync(self) -> int:
        """Give the sampler the policy's weights, unless it has them. Returns the bytes copied on all ranks."""
        if self._synced_version == self.policy.version:
            return 0
        self._transfer.run(self.policy.model.weights.tensors, self._sampler.weights.tensors)
        self._sampler.weights_changed(self.policy.version)
        self._synced_version = self.policy.version
        return self._transfer.total_bytes

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        """The sampler, with the current weights. All ranks enter and leave together."""
        self.sync()
        yield self._sampler
        self._world.barrier()

    def close(self) -> None:
        """Comes last: vLLM's shutdown takes the process groups with it."""
        self._world.barrier()
        self._sampler.close()


def start_policy(world: World, settings: Settings, source: ModelSource, files: WeightFiles) -> Policy:
    grid = Grid.start(world, settings.parallel, settings.batch.seed)
    dims, dtype = source.architecture.dims, getattr(torch, str(settings.model.torch_dtype))

    def load(recompute: bool) -> PackedGPT:
        model = PackedGPT(source, grid, dtype, recompute)
        files.load_into(model.weights, world, settings.sampler.bucket_bytes)
        return model

    model = load(bool(settings.parallel.gradient_checkpointing))
    optimizer = Optimizer(model, dims, grid, settings.optimizer)
    # After the optimizer: DDP briefly holds the policy's weights twice.
    frozen = load(recompute=False).requires_grad_(False).eval() if settings.loss.beta else None
    reference = None if frozen is None else lambda: nullcontext(frozen)
    head = FusedHead(grid, dims.vocab, settings.sampling.temperature, settings.loss)
    sizes = settings.batch.per_device_train_batch_size, settings.sampling.max_completion_length
    return Policy(grid, model, reference, head, optimizer, settings.loss, *sizes)


def sampler_class(use_vllm: bool) -> type:
    """Imports the engine that is used, and not the other."""
    if not use_vllm:
        from hybrid_grpo.rollout.transformers_sampler import TransformersSampler

        return TransformersSampler
    from hybrid_grpo.rollout.vllm_sampler import VllmSampler

    return VllmSampler


def _start_sampler(world: World, settings: Settings, source: ModelSource, policy: Policy) -> Sampler:
    sampler, dtype = settings.sampler, policy.model.weights.dtype
    if not sampler.use_vllm:
        return sampler_class(use_vllm=False)(source, dtype, world)
    assert sampler.vllm_tensor_parallel_size and sampler.vllm_max_model_len
    cache_bytes = None
    if sampler.vllm_gpu_memory_utilization is None:
        free = min(world.gather(free_bytes(world) - policy.optimizer.moment_bytes))
        replicas = world.size // sampler.vllm_tensor_parallel_size
        with world.agreeing():
            cache_bytes = kv_cache_bytes(
                source.architecture,
                tp_size=sampler.vllm_tensor_parallel_size,
                itemsize=dtype.itemsize,
                sequences=ceil(prompts_per_step(settings.batch, world.size) / replicas)
                * settings.batch.num_generations,
                max_tokens=sampler.vllm_max_model_len,
                free_bytes=free,
            )
    return sampler_class(use_vllm=True)(source, dtype, world, sampler, sampler.vllm_max_model_len, cache_bytes)
