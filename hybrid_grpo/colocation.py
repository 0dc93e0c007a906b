"""The trainer and the sampler on the same devices: start-up order, the change between them, and shutdown.

Where both hold the same slices, the sampler reads the trainer's own memory. Otherwise they take turns, and one
always gives its memory back before the other takes any:

    update -> offload the trainer -> wake the sampler's weights -> sync -> wake its cache -> sample -> sleep -> onload
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from hybrid_grpo.config.mesh import Mesh
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.parallel.trainee import Trainee
from hybrid_grpo.resharding.executor import Transfer
from hybrid_grpo.resharding.model_layouts import same_slices
from hybrid_grpo.resharding.origins import Origins
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.weights import Weights
from hybrid_grpo.rollout.engines import adopt_engine_stream, start_sampler
from hybrid_grpo.rollout.sampler import LocalSampler, Sampler
from hybrid_grpo.runtime.errors import AgreedError, Stopped
from hybrid_grpo.runtime.memory import Phase, explaining_memory
from hybrid_grpo.runtime.world import World


class Colocation:
    overlaps = False

    def __init__(self, world: World, settings: Settings, origins: Origins) -> None:
        adopt_engine_stream(settings.sampler, world.device)
        self._world, self._settings, shared = world, settings, _shares_weights(settings, origins.model.source)
        # The trainer goes first: it owns the weights, and DDP moves them as it starts.
        self.trainee = Trainee(world, settings, origins, lends_weights=shared)
        self.policy = self.trainee.policy
        self.trainee.make_room()
        self._sampler = self._start_sampler(origins.model.source, self.policy.model.weights if shared else None)
        self._model_transfer = None if shared else self._transfer(self.policy.model.weights, self._sampler.weights)
        self._adapter_transfer = self._transfer(self.trainee.adapters, self._sampler.adapters)
        self._synced_version: int | None = None
        self._sent_bytes = 0
        self._back_to_training()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After an error, launched ranks end at once. A lone one may be a script's own process, which lives on."""
        if error is None or (isinstance(error, AgreedError | Stopped) and self._world.size == 1):
            self.close()

    def sync(self) -> int:
        """Wake the sampler with the policy's weights; sampling() must follow.

        Returns the bytes copied on all ranks since the last call, those for an evaluation included.
        """
        self._send_weights()
        sent, self._sent_bytes = self._sent_bytes, 0
        return sent

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        """The sampler, with the current weights. The policy is unusable inside. All ranks enter and leave together."""
        self._send_weights()
        try:
            with explaining_memory(Phase.SAMPLE):
                self._sampler.wake_cache()
                yield self._sampler
        except AgreedError:  # every rank is here, and the caller may want to save
            self._back_to_training()
            raise
        self._world.barrier()
        self._back_to_training()

    def close(self) -> None:
        """Comes last: vLLM's shutdown takes the process groups with it."""
        self._world.barrier()
        self.trainee.make_room()  # vLLM wakes before it shuts down
        self._sampler.close()

    @explaining_memory(Phase.SYNC)
    def _send_weights(self) -> None:
        model, adapters = self.trainee.make_room(), self.trainee.adapters
        if self._sampler.wake_weights():
            self._synced_version = None
        if self._synced_version == self.policy.version:
            return
        if self._model_transfer and (adapters is None or self._synced_version is None):  # a frozen base goes once
            self._model_transfer.run(model, self._sampler.weights.tensors)
            self._sent_bytes += self._model_transfer.total_bytes
        if self._adapter_transfer and adapters and self._sampler.adapters:
            self._adapter_transfer.run(adapters.tensors, self._sampler.adapters.tensors)
            self._sent_bytes += self._adapter_transfer.total_bytes
        self._sampler.weights_changed(self.policy.version)
        self._synced_version = self.policy.version

    def _back_to_training(self) -> None:
        self._sampler.sleep()
        self.trainee.come_back()

    def _transfer(self, source: Weights | None, target: Weights | None) -> Transfer | None:
        if source is None or target is None:
            return None
        copies = plan(source.layout, target.layout)
        return Transfer(copies, self._world, source.dtype, self._settings.sampler.bucket_bytes)

    @explaining_memory(Phase.SAMPLER)
    def _start_sampler(self, source: ModelSource, shared: Weights | None) -> LocalSampler:
        settings, dtype, lora = self._settings.sampler, self.policy.model.weights.dtype, self.trainee.lora
        sleep_level = self._settings.memory.sleep_level or 0
        return start_sampler(source, dtype, self._world, settings, lora=lora, shared=shared, sleep_level=sleep_level)


def _shares_weights(settings: Settings, source: ModelSource) -> bool:
    mesh, sampler_tp_size = Mesh.given(settings.parallel), settings.sampler.vllm_tensor_parallel_size or 1
    return same_slices(mesh.tp, mesh.pp, sampler_tp_size, source.architecture.dims.experts, mesh.ep)
