"""The trainer and the sampler on the same devices: start-up order, the change between them, and shutdown.

Where both hold the same slices, the sampler reads the trainer's own memory. Otherwise they take turns, and one
always gives its memory back before the other takes any:

    update -> offload the trainer -> wake the sampler's weights -> sync -> wake its cache -> sample -> sleep -> onload
"""

import os
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from hybrid_grpo.config.engines import ParallelDims, api_key
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.distributed import stop
from hybrid_grpo.distributed.memory import Phase, explaining_memory
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import CollectiveError, Stopped
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.parallel.policy import Policy
from hybrid_grpo.parallel.train_engine import TrainEngine
from hybrid_grpo.resharding.initial_weights import InitialWeights
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import same_slices
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.transfer import Transfer
from hybrid_grpo.rollout.base import LocalSampler, Sampler, adopt_engine_stream, require_idle, start_sampler
from hybrid_grpo.rollout.server.client import (
    Address,
    Connection,
    Heartbeat,
    ServerSampler,
    connect_request,
    open_session,
)
from hybrid_grpo.rollout.server.listening import is_loopback
from hybrid_grpo.rollout.server.protocol import ConnectResponse, SessionMessage
from hybrid_grpo.rollout.server.spawn import SpawnedServer
from hybrid_grpo.rollout.server.weight_sender import WeightSender, weight_buckets


def start_engines(world: World, settings: ResolvedSettings, initial_weights: InitialWeights) -> "Engines":
    """Build the trainer and its sampler. Use the result in a `with` block."""
    if len(set(world.gather((settings.parallel, settings.memory, settings.sampler)))) > 1:
        raise CollectiveError("The nodes made different plans. Give all the same flags, and the same --gpu_memory_gb.")
    if not settings.sampler.uses_server:
        return ColocatedEngines(world, settings, initial_weights)

    return ServerEngines(world, settings, initial_weights)


class Engines(AbstractContextManager["Engines"]):
    """The trainer and its sampler, and the weight sync between them. All ranks make the same calls."""

    samples_during_training: bool  # whether another thread may go on using the sampler after `sampling` has ended
    train_engine: TrainEngine
    policy: Policy
    _synced_version: int | None = None  # the policy version that the sampler has
    _sent_bytes = 0

    def sync_weights(self) -> int:
        """Give the sampler the policy's weights. Follow this with `sampling`.

        Returns the bytes copied on all ranks since the last call, including those for an evaluation.
        """
        self._send_weights()
        sent, self._sent_bytes = self._sent_bytes, 0
        return sent

    @abstractmethod
    def sampling(self) -> AbstractContextManager[Sampler]:
        """Return the sampler, ready for requests and with the policy's current weights."""

    @abstractmethod
    def _send_weights(self) -> None:
        """Offload the trainer if the settings say so, and update the sampler unless it has this version."""


class ColocatedEngines(Engines):
    """The trainer and the sampler on the same GPUs."""

    samples_during_training = False

    def __init__(self, world: World, settings: ResolvedSettings, initial_weights: InitialWeights) -> None:
        adopt_engine_stream(settings.sampler, world.device)
        self._world, self._settings, shared = world, settings, _shares_weights(settings, initial_weights.model.source)
        # The trainer goes first: it owns the weights, and DDP moves them as it starts.
        self.train_engine = TrainEngine(world, settings, initial_weights, share_weights=shared)
        self.policy = self.train_engine.policy
        self.train_engine.offload()
        self._sampler = self._start_sampler(initial_weights.model.source, self.policy.model.weights if shared else None)
        self._model_transfer = None if shared else self._transfer(self.policy.model.weights, self._sampler.weights)
        self._adapter_transfer = self._transfer(self.train_engine.adapters, self._sampler.adapters)
        self._back_to_training()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After an error, launched ranks end at once. A lone one may be a script's own process, which lives on."""
        if error is None or (isinstance(error, CollectiveError | Stopped) and self._world.size == 1):
            self.close()

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        """The sampler, with the current weights. The policy is unusable inside. All ranks enter and leave together."""
        self._send_weights()
        try:
            with explaining_memory(Phase.SAMPLE):
                self._sampler.wake_cache()
                yield self._sampler
        except CollectiveError:  # every rank is here, and the caller may want to save
            self._back_to_training()
            raise
        self._world.barrier()
        self._back_to_training()

    def close(self) -> None:
        """Comes last: vLLM's shutdown takes the process groups with it."""
        self._world.barrier()
        self.train_engine.offload()  # vLLM wakes before it shuts down
        self._sampler.close()

    @explaining_memory(Phase.SYNC)
    def _send_weights(self) -> None:
        model, adapters = self.train_engine.offload(), self.train_engine.adapters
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
        self.train_engine.onload()

    def _transfer(self, source: Weights | None, target: Weights | None) -> Transfer | None:
        if source is None or target is None:
            return None
        copies = plan(source.layout, target.layout)
        return Transfer(copies, self._world, source.dtype, self._settings.sampler.bucket_bytes)

    @explaining_memory(Phase.SAMPLER)
    def _start_sampler(self, source: ModelSource, shared: Weights | None) -> LocalSampler:
        settings, dtype, lora = self._settings.sampler, self.policy.model.weights.dtype, self.train_engine.lora
        sleep_level = self._settings.memory.sleep_level
        return start_sampler(source, dtype, self._world, settings, lora=lora, shared=shared, sleep_level=sleep_level)


def _shares_weights(settings: ResolvedSettings, source: ModelSource) -> bool:
    mesh, sampler_tp_size = ParallelDims.given(settings.parallel), settings.sampler.tp_size
    return same_slices(mesh.tp, mesh.pp, sampler_tp_size, source.architecture.dims.experts, mesh.ep)


class ServerEngines(Engines):
    """A rollout server samples on GPUs of its own, and the trainer pushes weights to it."""

    samples_during_training = True

    def __init__(self, world: World, settings: ResolvedSettings, initial_weights: InitialWeights) -> None:
        self._world, self._settings, source = world, settings, initial_weights.model.source
        self._own: SpawnedServer | None = None
        with ExitStack() as self._ending:
            self._connection = self._connect(source)
            # Another's server may refuse this run, which should show before weights load. Ours loads meanwhile.
            welcome = None if settings.sampler.vllm_device else self._take_server(source)
            self.train_engine = TrainEngine(
                world, settings, initial_weights, share_weights=True
            )  # so that they never leave the GPU
            self.policy = self.train_engine.policy
            welcome = welcome or self._take_server(source)
            self._sender = self._ending.enter_context(closing(WeightSender(self._connection, welcome, world)))
            self._ending = self._ending.pop_all()
        self._sampler = ServerSampler(self._connection, welcome.session, world)
        base, adapters, bucket_bytes = (
            self.policy.model.weights,
            self.train_engine.adapters,
            settings.sampler.bucket_bytes,
        )
        self._frozen = weight_buckets(base, base.dtype, world, bucket_bytes) if adapters else []
        self._trained = weight_buckets(adapters or base, base.dtype, world, bucket_bytes)

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        """The sampler stays usable afterwards. No rank may have requests in flight at the next sync."""
        self._send_weights()
        yield self._sampler

    def close(self) -> None:
        """Runs no collective, so one rank may call it after an error of its own."""
        self._ending.close()

    @explaining_memory(Phase.SYNC)
    def _send_weights(self) -> None:
        with self._world.sync_errors():
            if self._sampler.failure:  # on a thread, whose result nobody has asked for yet
                raise self._sampler.failure
        self.train_engine.offload()
        if self._synced_version == self.policy.version:
            return
        require_idle(self._sampler.in_flight, "change its weights")
        buckets = [*self._frozen, *self._trained]
        self._sender.push(buckets, self.policy.version)
        self._sent_bytes += sum(bucket.bytes for bucket in buckets)
        self._frozen = []
        self._synced_version = self._sampler.policy_version = self.policy.version

    def _connect(self, source: ModelSource) -> Connection:
        world, settings = self._world, self._settings
        with world.sync_errors():
            address = Address(settings.server.vllm_server_host, settings.server.vllm_server_port, api_key())
            if settings.sampler.vllm_device and world.is_main:
                self._own = self._ending.enter_context(closing(SpawnedServer(settings, source)))
                address = self._own.address
        address = world.gather(address)[0] if settings.sampler.vllm_device else address
        with world.sync_errors():
            return self._ending.enter_context(closing(Connection(address)))

    def _take_server(self, source: ModelSource) -> ConnectResponse:
        world, mine = self._world, None
        with world.sync_errors():
            if world.is_main:
                hello = connect_request(self._settings, source, world.device.type)
                mine = open_session(self._connection, hello, self._settings.server.vllm_server_timeout, self._gives_up)
                if mine:
                    self._ending.callback(Heartbeat(self._connection, mine.session).end)
        if (welcome := world.gather(mine)[0]) is None:
            stop.stop_before_training(world)
        assert welcome is not None
        with world.sync_errors():  # each rank samples for itself, and one on another node may not get through
            self._connection.post("heartbeat", SessionMessage(session=welcome.session))
        if not is_loopback(welcome.your_address) and os.environ.get("NCCL_SOCKET_IFNAME") == "lo":
            del os.environ["NCCL_SOCKET_IFNAME"]  # a one-node job's default. NCCL reads it at its first collective
        return welcome

    def _gives_up(self) -> bool:
        if self._own:
            self._own.require_running()
        return stop.signalled()
