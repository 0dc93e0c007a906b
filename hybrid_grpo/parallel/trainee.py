"""The trainer's side of a rank: builds the policy, and moves it out of the sampler's way."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.adapters import Lora
from hybrid_grpo.models.architecture import Architecture
from hybrid_grpo.parallel.adapters import Adapters
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.head import FusedHead
from hybrid_grpo.parallel.model import PackedGPT
from hybrid_grpo.parallel.offload import HostCopy
from hybrid_grpo.parallel.optimizer import Optimizer
from hybrid_grpo.parallel.policy import Policy
from hybrid_grpo.resharding.files import WeightFiles
from hybrid_grpo.resharding.origins import MASTER, Origins, SavedTraining
from hybrid_grpo.resharding.weights import Weights
from hybrid_grpo.runtime.extensions import TRANSFORMER_ENGINE, extension, keep_float32_exact
from hybrid_grpo.runtime.memory import Phase, explaining_memory
from hybrid_grpo.runtime.world import World


class Trainee:
    """All ranks build it together. With `lends_weights`, the sampler is to use them in place, so they never move."""

    @explaining_memory(Phase.LOAD)
    def __init__(self, world: World, settings: Settings, origins: Origins, lends_weights: bool) -> None:
        self._settings, self._grid = settings, Grid.start(world, settings.parallel, settings.batch.seed)
        self._dtype = getattr(torch, str(settings.model.torch_dtype))
        if self._dtype == torch.float32 and extension(TRANSFORMER_ENGINE).is_active:
            keep_float32_exact()  # with local layers too: Megatron's router takes its product wherever it is present
        source, resumed = origins.model.source, origins.resumed
        self.lora = Lora.of(settings.model, source.architecture)
        model = PackedGPT(source, self._grid, self._dtype, bool(settings.parallel.gradient_checkpointing))
        if self.lora or not resumed:
            self._load(origins.model.files, model.weights)
        adapters = Adapters(model, self.lora, self._grid, settings.batch.seed) if self.lora else None
        self.adapters = adapters.weights if adapters else None
        optimizer = self._optimizer(model, (self.lora.table if self.lora else source.architecture), resumed)
        if settings.memory.offload_model:
            optimizer.release_gradients()
        # After the optimizer: DDP briefly holds the policy's weights twice.
        reference = self._reference(origins, adapters) if settings.loss.beta else None
        head = FusedHead(self._grid, source.architecture.dims.vocab, settings.sampling.temperature, settings.loss)
        sizes = settings.parallel.micro_batch_tokens, settings.sampling.max_completion_length
        self.policy = Policy(self._grid, model, reference, head, optimizer, settings.loss, *sizes)
        self.policy.version = resumed.steps if resumed else 0
        self._host = HostCopy(model.weights) if settings.memory.offload_model and not lends_weights else None

    def make_room(self) -> Mapping[str, torch.Tensor]:
        """Does what --offload_model asks, until come_back(). Returns the model's weights, wherever they now are."""
        if self._settings.memory.offload_model:
            self.policy.optimizer.release_gradients()
        if self._host is None:
            return self.policy.model.weights.tensors
        self._host.offload(0 if self.lora else self.policy.version)
        return self._host.tensors

    @explaining_memory(Phase.UPDATE)
    def come_back(self) -> None:
        """The gradients return later, with the update, so that the reference can have their room first."""
        if self._host is not None:
            self._host.onload()

    def _optimizer(self, model: PackedGPT, table: Architecture, resumed: SavedTraining | None) -> Optimizer:
        trained, settings = self.adapters or model.weights, self._settings
        if resumed:
            self._load(resumed.optimizer[MASTER] if self._dtype == torch.float32 else resumed.trained, trained)
        optimizer = Optimizer(
            model, trained, table, self._grid, settings.optimizer, bool(settings.memory.offload_optimizer)
        )
        if resumed:
            for kind, state in optimizer.state.for_loading(resumed.steps - resumed.skipped).items():
                if kind != MASTER or self._dtype != torch.float32:
                    self._load(resumed.optimizer[kind], state)
        return optimizer

    def _reference(
        self, origins: Origins, adapters: Adapters | None
    ) -> Callable[[], AbstractContextManager[PackedGPT]]:
        if adapters and not origins.reference:
            return adapters.off
        stored = origins.reference or origins.model
        model = PackedGPT(stored.source, self._grid, self._dtype, recompute=False).requires_grad_(False).eval()
        self._load(stored.files, model.weights)
        if not self._settings.memory.offload_model:
            return lambda: nullcontext(model)
        host = HostCopy(model.weights)
        host.offload()
        return lambda: self._in_the_gradients_room(host, model)

    @contextmanager
    def _in_the_gradients_room(self, host: HostCopy, reference: PackedGPT) -> Iterator[PackedGPT]:
        self.policy.optimizer.release_gradients()  # where one generation feeds several steps, no sampler has asked
        with explaining_memory(Phase.UPDATE):
            host.onload()
        yield reference
        host.offload()

    def _load(self, files: WeightFiles, weights: Weights) -> None:
        files.load_into(weights, self._grid.world, self._settings.sampler.bucket_bytes)
