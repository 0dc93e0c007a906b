"""The trainer's side of a rank: builds the policy, and moves it out of the sampler's way."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.distributed.memory import Phase, explaining_memory
from hybrid_grpo.distributed.world import World
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.spec import Architecture
from hybrid_grpo.parallel.extensions import TRANSFORMER_ENGINE, extension, keep_float32_exact
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.lm_head import FusedLMHead
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.model.lora import Adapters
from hybrid_grpo.parallel.offload import CpuOffload
from hybrid_grpo.parallel.optimizer import Optimizer
from hybrid_grpo.parallel.policy import Policy
from hybrid_grpo.resharding.initial_weights import MASTER, InitialWeights, SavedTraining
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.safetensors_io import WeightFiles


class TrainEngine:
    """All ranks build it together. With `share_weights`, the sampler is to use them in place, so they never move."""

    @explaining_memory(Phase.LOAD)
    def __init__(
        self, world: World, settings: ResolvedSettings, initial_weights: InitialWeights, share_weights: bool
    ) -> None:
        self._settings, self._grid = settings, ParallelState.start(world, settings.parallel, settings.batch.seed)
        self._dtype = getattr(torch, settings.model.torch_dtype)
        if self._dtype == torch.float32 and extension(TRANSFORMER_ENGINE).is_active:
            keep_float32_exact()  # with local layers too: Megatron's router takes its product wherever it is present
        source, resumed = initial_weights.model.source, initial_weights.resumed
        self.lora = Lora.of(settings.model, source.architecture)
        model = PackedGPT(source, self._grid, self._dtype, settings.parallel.gradient_checkpointing)
        if self.lora or not resumed:
            self._load(initial_weights.model.files, model.weights)
        adapters = Adapters(model, self.lora, self._grid, settings.batch.seed) if self.lora else None
        self.adapters = adapters.weights if adapters else None
        optimizer = self._optimizer(model, (self.lora.table if self.lora else source.architecture), resumed)
        if settings.memory.offload_model:
            optimizer.release_gradients()
        # After the optimizer: DDP briefly holds the policy's weights twice.
        reference = self._reference(initial_weights, adapters) if settings.loss.beta else None
        head = FusedLMHead(self._grid, source.architecture.dims.vocab, settings.sampling.temperature, settings.loss)
        sizes = settings.parallel.micro_batch_tokens, settings.sampling.max_completion_length
        self.policy = Policy(self._grid, model, reference, head, optimizer, settings.loss, *sizes)
        self.policy.version = resumed.steps if resumed else 0
        self._host = CpuOffload(model.weights) if settings.memory.offload_model and not share_weights else None

    def offload(self) -> Mapping[str, torch.Tensor]:
        """Does what --offload_model asks, until onload(). Returns the model's weights, wherever they now are."""
        if self._settings.memory.offload_model:
            self.policy.optimizer.release_gradients()
        if self._host is None:
            return self.policy.model.weights.tensors
        self._host.offload(0 if self.lora else self.policy.version)
        return self._host.tensors

    @explaining_memory(Phase.UPDATE)
    def onload(self) -> None:
        """The gradients return later, with the update, so that the reference can have their room first."""
        if self._host is not None:
            self._host.onload()

    def _optimizer(self, model: PackedGPT, table: Architecture, resumed: SavedTraining | None) -> Optimizer:
        trained, settings = self.adapters or model.weights, self._settings
        if resumed:
            self._load(resumed.optimizer[MASTER] if self._dtype == torch.float32 else resumed.trained, trained)
        optimizer = Optimizer(model, trained, table, self._grid, settings.optimizer, settings.memory.offload_optimizer)
        if resumed:
            for kind, state in optimizer.state.for_loading(resumed.steps - resumed.skipped).items():
                if kind != MASTER or self._dtype != torch.float32:
                    self._load(resumed.optimizer[kind], state)
        return optimizer

    def _reference(
        self, initial_weights: InitialWeights, adapters: Adapters | None
    ) -> Callable[[], AbstractContextManager[PackedGPT]]:
        if adapters and not initial_weights.reference:
            return adapters.off
        stored = initial_weights.reference or initial_weights.model
        model = PackedGPT(stored.source, self._grid, self._dtype, recompute=False).requires_grad_(False).eval()
        self._load(stored.files, model.weights)
        if not self._settings.memory.offload_model:
            return lambda: nullcontext(model)
        host = CpuOffload(model.weights)
        host.offload()
        return lambda: self._in_the_gradients_room(host, model)

    @contextmanager
    def _in_the_gradients_room(self, host: CpuOffload, reference: PackedGPT) -> Iterator[PackedGPT]:
        self.policy.optimizer.release_gradients()  # where one generation feeds several steps, no sampler has asked
        with explaining_memory(Phase.UPDATE):
            host.onload()
        yield reference
        host.offload()

    def _load(self, files: WeightFiles, weights: Weights) -> None:
        files.load_into(weights, self._grid.world, self._settings.sampler.bucket_bytes)
