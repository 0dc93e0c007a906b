"""Starts the trainer and the sampler, syncs the weights between them, and shuts them down.

The sampler is either colocated on the trainer's GPUs, or a rollout server. If a colocated sampler has the same weight
shards as the trainer, it reads the trainer's own memory. Otherwise each has a copy.
With --offload_model and a --sleep_level, each frees its memory before the other allocates:

    update -> offload the trainer -> wake the sampler's weights -> sync -> wake its cache -> sample -> sleep -> onload
"""

import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager

from hybrid_grpo.config.engines import ParallelDims, api_key
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.distributed import stop
from hybrid_grpo.distributed.memory import Phase, explain_oom
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import CollectiveError, Stopped
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.parallel.policy import Policy
from hybrid_grpo.parallel.train_engine import TrainEngine
from hybrid_grpo.resharding.initial_weights import InitialWeights
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import same_slices
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.transfer import Sliceable, Transfer
from hybrid_grpo.rollout.base import LocalSampler, Sampler, adopt_engine_stream, check_idle, start_sampler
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

    samples_during_training: bool  # whether another thread may keep using the sampler after `sampling` has ended
    train_engine: TrainEngine
    policy: Policy
    _synced_version: int | None = None  # the policy version that the sampler has
    _sent_bytes = 0

    def sync_weights(self) -> int:
        """Give the sampler the policy's weights. Follow this with `sampling`.

        Returns the bytes copied on all ranks since the last call, including those for an evaluation.
        """
        self._update_sampler()
        sent, self._sent_bytes = self._sent_bytes, 0
        return sent

    @abstractmethod
    def sampling(self) -> AbstractContextManager[Sampler]:
        """Return the sampler, ready for requests and with the policy's current weights."""

    @abstractmethod
    def _update_sampler(self) -> None:
        """Offload the trainer if the settings say so, and update the sampler unless it has this version."""


class ColocatedEngines(Engines):
    """The trainer and the sampler on the same GPUs."""

    samples_during_training = False

    def __init__(self, world: World, settings: ResolvedSettings, initial_weights: InitialWeights) -> None:
        adopt_engine_stream(settings.sampler, world.device)
        self._world, self._settings, shared = world, settings, _shares_weights(settings, initial_weights.model.source)
        # The trainer goes first: it owns the weights, and DDP moves them as it starts.
        self.train_engine = TrainEngine(world, settings, initial_weights, keep_weights_on_gpu=shared)
        self.policy = self.train_engine.policy
        self.train_engine.offload()
        self._sampler = self._start_sampler(initial_weights.model.source, self.policy.model.weights if shared else None)
        self._model_transfers = self._plan_transfers(
            self.policy.model.weights, self._sampler.weights, self._sampler.unshared
        )
        self._adapter_transfers = self._plan_transfers(self.train_engine.adapters, self._sampler.adapters)
        self._back_to_training()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Close, except after an error that ends the process.

        A single rank may be a user's script, which keeps running.
        """
        if error is None or (isinstance(error, CollectiveError | Stopped) and self._world.size == 1):
            self.close()

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        """Yield the sampler with the current weights. All ranks enter together, and can't use the policy inside."""
        self._update_sampler()  # does nothing after sync_weights(); an evaluation comes here without one
        try:
            with explain_oom(Phase.SAMPLE):
                self._sampler.wake_cache()
                yield self._sampler
        except (CollectiveError, Stopped):  # every rank is here, and the caller may want to save
            self._back_to_training()
            raise
        self._world.barrier()
        self._back_to_training()

    def close(self) -> None:
        """Shut the sampler down. Call this last, because vLLM also destroys the process groups."""
        self._world.barrier()
        self.train_engine.offload()  # vLLM wakes before it shuts down
        self._sampler.close()

    @explain_oom(Phase.SYNC)
    def _update_sampler(self) -> None:
        model, adapters = self.train_engine.offload(), self.train_engine.adapters
        weights_were_dropped = self._sampler.wake_weights()
        if weights_were_dropped:
            self._synced_version = None
        if self._synced_version == self.policy.version:
            return
        if adapters is None or self._synced_version is None:  # a frozen base is sent once
            self._send(self._model_transfers, model, self._sampler.weights)
        if adapters and self._sampler.adapters:
            self._send(self._adapter_transfers, adapters.tensors, self._sampler.adapters)
        self._sampler.weights_changed(self.policy.version)
        self._synced_version = self.policy.version

    def _send(self, transfers: list[Transfer], source: Mapping[str, Sliceable], target: Weights) -> None:
        for transfer in transfers:
            transfer.run(source, target.tensors)
            self._sent_bytes += transfer.total_bytes

    def _back_to_training(self) -> None:
        self._sampler.sleep()
        self.train_engine.onload()

    def _plan_transfers(
        self, source: Weights | None, target: Weights | None, only: set[str] | None = None
    ) -> list[Transfer]:
        """Plan the copies into `target`, or into those of its local tensors that `only` names."""
        if source is None or target is None or only == set():
            return []
        transfers = []
        for dtype, layout in source.layout.by_dtype(source.dtype).items():
            copies = plan(layout, target.layout.only(layout.shapes))
            copies = [copy for copy in copies if only is None or copy.target.name in only]
            transfers.append(Transfer(copies, self._world, dtype, self._settings.sampler.bucket_bytes))
        return transfers

    @explain_oom(Phase.START_SAMPLER)
    def _start_sampler(self, source: ModelSource, shared: Weights | None) -> LocalSampler:
        settings, dtype, lora = self._settings.sampler, self.policy.model.weights.dtype, self.train_engine.lora
        sleep_level = self._settings.memory.sleep_level
        return start_sampler(source, dtype, self._world, settings, lora=lora, shared=shared, sleep_level=sleep_level)


def _shares_weights(settings: ResolvedSettings, source: ModelSource) -> bool:
    """Return whether the trainer and the sampler hold the same weight shards on each rank."""
    sizes, sampler_tp_size = ParallelDims.given(settings.parallel), settings.sampler.tp_size
    return same_slices(sizes.tp, sizes.pp, sampler_tp_size, source.spec.experts, sizes.ep)


class ServerEngines(Engines):
    """A rollout server samples on GPUs of its own, and the trainer pushes weights to it."""

    samples_during_training = True

    def __init__(self, world: World, settings: ResolvedSettings, initial_weights: InitialWeights) -> None:
        self._world, self._settings, source = world, settings, initial_weights.model.source
        self._spawned_server: SpawnedServer | None = None
        with ExitStack() as self._cleanup:
            self._connection = self._connect(source)
            # An external server may refuse this run, so ask before loading weights. Our own server loads in parallel.
            welcome = None if settings.sampler.vllm_device else self._open_session(source)
            self.train_engine = TrainEngine(world, settings, initial_weights, keep_weights_on_gpu=True)
            self.policy = self.train_engine.policy
            welcome = welcome or self._open_session(source)
            self._sender = self._cleanup.enter_context(closing(WeightSender(self._connection, welcome, world)))
            self._cleanup = self._cleanup.pop_all()
        self._sampler = ServerSampler(self._connection, welcome.session, world)
        base, adapters = self.policy.model.weights, self.train_engine.adapters
        bucket_bytes = settings.sampler.bucket_bytes
        self._frozen_buckets = weight_buckets(base, base.dtype, world, bucket_bytes) if adapters else []
        self._trained_buckets = weight_buckets(adapters or base, base.dtype, world, bucket_bytes)

    def __exit__(self, *error: object) -> None:
        self.close()

    @contextmanager
    def sampling(self) -> Iterator[Sampler]:
        """Yield the sampler, which stays usable afterwards. No rank may have requests in flight at the next sync."""
        self._update_sampler()  # does nothing after sync_weights(); an evaluation comes here without one
        yield self._sampler

    def close(self) -> None:
        """Disconnect from the server. This runs no collective, so one rank may call it after its own error."""
        self._cleanup.close()

    @explain_oom(Phase.SYNC)
    def _update_sampler(self) -> None:
        with self._world.sync_errors():
            if self._sampler.failure:  # from a background rollout whose result hasn't been read yet
                raise self._sampler.failure
        self.train_engine.offload()
        if self._synced_version == self.policy.version:
            return
        check_idle(self._sampler.in_flight, "change its weights")
        buckets = [*self._frozen_buckets, *self._trained_buckets]
        self._sender.push(buckets, self.policy.version)
        self._sent_bytes += sum(bucket.bytes for bucket in buckets)
        self._frozen_buckets = []
        self._synced_version = self._sampler.policy_version = self.policy.version

    def _connect(self, source: ModelSource) -> Connection:
        world, settings = self._world, self._settings
        with world.sync_errors():
            address = Address(settings.server.vllm_server_host, settings.server.vllm_server_port, api_key())
            if settings.sampler.vllm_device and world.is_main:
                self._spawned_server = self._cleanup.enter_context(closing(SpawnedServer(settings, source)))
                address = self._spawned_server.address
        address = world.gather(address)[0] if settings.sampler.vllm_device else address
        with world.sync_errors():
            return self._cleanup.enter_context(closing(Connection(address)))

    def _open_session(self, source: ModelSource) -> ConnectResponse:
        """Wait for the server, open a session, and check that every rank can reach it."""
        world, response = self._world, None
        with world.sync_errors():
            if world.is_main:
                hello = connect_request(self._settings, source, world.device.type)
                response = open_session(
                    self._connection, hello, self._settings.server.vllm_server_timeout, self._should_stop_waiting
                )
                if response:
                    self._cleanup.callback(Heartbeat(self._connection, response.session).end)
        if (welcome := world.gather(response)[0]) is None:
            stop.stop_before_training(world)
        assert welcome is not None
        with world.sync_errors():  # each rank sends its own requests, and a rank on another node may be blocked
            self._connection.post("heartbeat", SessionMessage(session=welcome.session))
        if not is_loopback(welcome.your_address) and os.environ.get("NCCL_SOCKET_IFNAME") == "lo":
            del os.environ["NCCL_SOCKET_IFNAME"]  # a one-node job's default. NCCL reads it at its first collective
        return welcome

    def _should_stop_waiting(self) -> bool:
        """Return whether to stop waiting for the server. Raises if a server that we started has died."""
        if self._spawned_server:
            self._spawned_server.require_running()
        return stop.signalled()
