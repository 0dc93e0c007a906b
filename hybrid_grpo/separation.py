"""The trainer and the sampler on different devices: a server samples, and the trainer pushes weights to it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Self

from hybrid_grpo.config.server import api_key
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.parallel.trainee import Trainee
from hybrid_grpo.resharding.origins import Origins
from hybrid_grpo.rollout.checks import require_idle
from hybrid_grpo.rollout.sampler import Sampler
from hybrid_grpo.rollout.server.connection import Address, Connection
from hybrid_grpo.rollout.server.listening import is_loopback
from hybrid_grpo.rollout.server.own_server import OwnServer
from hybrid_grpo.rollout.server.protocol import Ticket, Welcome
from hybrid_grpo.rollout.server.sampler import ServerSampler
from hybrid_grpo.rollout.server.sender import Sender, gatherings
from hybrid_grpo.rollout.server.session import Heartbeat, hello_of, shake_hands
from hybrid_grpo.runtime import stop
from hybrid_grpo.runtime.memory import Phase, explaining_memory
from hybrid_grpo.runtime.world import World


class Separation:
    overlaps = True

    def __init__(self, world: World, settings: Settings, origins: Origins) -> None:
        self._world, self._settings, source = world, settings, origins.model.source
        self._own: OwnServer | None = None
        with ExitStack() as self._ending:
            self._connection = self._connect(source)
            # Another's server may refuse this run, which should show before weights load. Ours loads meanwhile.
            welcome = None if settings.sampler.vllm_device else self._take_server(source)
            self.trainee = Trainee(world, settings, origins, lends_weights=True)  # so that they never leave the GPU
            self.policy = self.trainee.policy
            welcome = welcome or self._take_server(source)
            self._sender = self._ending.enter_context(closing(Sender(self._connection, welcome, world)))
            self._ending = self._ending.pop_all()
        self._sampler = ServerSampler(self._connection, welcome.session, world)
        base, adapters, bucket_bytes = self.policy.model.weights, self.trainee.adapters, settings.sampler.bucket_bytes
        self._frozen = gatherings(base, base.dtype, world, bucket_bytes) if adapters else []
        self._trained = gatherings(adapters or base, base.dtype, world, bucket_bytes)
        self._synced_version: int | None = None
        self._sent_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def sync(self) -> int:
        self._send_weights()
        sent, self._sent_bytes = self._sent_bytes, 0
        return sent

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
        with self._world.agreeing():
            if self._sampler.failure:  # on a thread, whose result nobody has asked for yet
                raise self._sampler.failure
        self.trainee.make_room()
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
        with world.agreeing():
            address = Address(settings.server.vllm_server_host, settings.server.vllm_server_port, api_key())
            if settings.sampler.vllm_device and world.is_main:
                self._own = self._ending.enter_context(closing(OwnServer(settings, source)))
                address = self._own.address
        address = world.gather(address)[0] if settings.sampler.vllm_device else address
        with world.agreeing():
            return self._ending.enter_context(closing(Connection(address)))

    def _take_server(self, source: ModelSource) -> Welcome:
        world, mine = self._world, None
        with world.agreeing():
            if world.is_main:
                hello = hello_of(self._settings, source, world.device.type)
                mine = shake_hands(self._connection, hello, self._settings.server.vllm_server_timeout, self._gives_up)
                if mine:
                    self._ending.callback(Heartbeat(self._connection, mine.session).end)
        if (welcome := world.gather(mine)[0]) is None:
            stop.stop_before_training(world)
        assert welcome is not None
        with world.agreeing():  # each rank samples for itself, and one on another node may not get through
            self._connection.post("heartbeat", Ticket(session=welcome.session))
        if not is_loopback(welcome.your_address) and os.environ.get("NCCL_SOCKET_IFNAME") == "lo":
            del os.environ["NCCL_SOCKET_IFNAME"]  # a one-node job's default. NCCL reads it at its first collective
        return welcome

    def _gives_up(self) -> bool:
        if self._own:
            self._own.require_running()
        return stop.signalled()
