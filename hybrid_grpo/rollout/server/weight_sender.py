"""Pushes weights to the server. Each bucket in turn is gathered on the main rank, and broadcast from there."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist

from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import first_line
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.transfer import Transfer, sendable
from hybrid_grpo.rollout.server.client import Connection, ServerLost
from hybrid_grpo.rollout.server.protocol import (
    TIMEOUT_SECONDS,
    Bucket,
    ConnectResponse,
    FinishWeightUpdate,
    InitWeightTransfer,
    SessionMessage,
    StoreEntry,
    TensorRows,
)
from hybrid_grpo.rollout.server.transport import (
    SENDER,
    Channel,
    GlooChannel,
    bucket_layout,
    bucket_numel,
    bucket_views,
    split_into_buckets,
)

POLL_SECONDS = 0.02


class RelayedStore(dist.Store):
    """A store that lives in the server and is reached over HTTP. It has only the calls of gloo's rendezvous."""

    def __init__(self, connection: Connection, session: str) -> None:
        super().__init__()
        self._connection, self._session = connection, session

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._connection.post("store", StoreEntry(session=self._session, key=key, value=value.hex()))

    def get(self, key: str) -> bytes:
        query, deadline = StoreEntry(session=self._session, key=key), time.monotonic() + TIMEOUT_SECONDS
        while (value := StoreEntry.model_validate_json(self._connection.post("store", query)).value) is None:
            if time.monotonic() > deadline:
                raise ServerLost(self._connection.address, "its workers did not join the weight channel")
            time.sleep(POLL_SECONDS)
        return bytes.fromhex(value)

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)


class WeightBucket:
    """One bucket's rows, and the transfer that gathers them on the main rank."""

    def __init__(
        self, weights: Weights, pieces: Sequence[TensorRows], dtype: torch.dtype, world: World, bucket_bytes: int
    ) -> None:
        self.pieces, self._weights, self._dtype, self._world = tuple(pieces), weights, dtype, world
        self._layout = bucket_layout(pieces, weights.layout.shapes)
        copies = plan(weights.layout.only(self._layout.shapes), self._layout)
        self._transfer = Transfer(copies, world, dtype, bucket_bytes)
        self.bytes = self._transfer.total_bytes

    def gather_on_main(self) -> torch.Tensor:
        """Gather the bucket as a flat tensor on the main rank. Call on all ranks; the others get an empty tensor."""
        is_main = self._world.is_main
        size = bucket_numel(self._layout) if is_main else 0
        flat = torch.empty(size, dtype=self._dtype, device=self._world.device)
        self._transfer.run(self._weights.tensors, dict(bucket_views(self._layout, flat)) if is_main else {})
        return flat


def weight_buckets(weights: Weights, dtype: torch.dtype, world: World, bucket_bytes: int) -> list[WeightBucket]:
    """Plan the buckets in which `weights` are sent, using at most `bucket_bytes` of extra memory."""
    half = bucket_bytes // 2  # the main rank holds both the bucket that it broadcasts and the transfer's buffer
    return [
        WeightBucket(weights, pieces, own, world, half)
        for own, layout in weights.layout.by_dtype(dtype).items()
        for pieces in split_into_buckets(layout.shapes, half // own.itemsize)
    ]


class WeightSender:
    """The trainer's end of the weight channel. All ranks make the same calls, and all raise if the server is lost."""

    def __init__(self, connection: Connection, response: ConnectResponse, world: World) -> None:
        self._connection, self._session, self._world = connection, response.session, world
        self._channel: Channel | None = None
        with self._sync_channel_errors():
            if world.is_main:
                self._channel = self._join(response)

    def push(self, buckets: Sequence[WeightBucket], policy_version: int) -> None:
        """Send all buckets. The server pauses sampling until it has checked that it received every row."""
        with self._sync_channel_errors():
            if self._channel:
                self._connection.post("start_weight_update", SessionMessage(session=self._session))
        for bucket in buckets:
            flat = bucket.gather_on_main()
            with self._sync_channel_errors():
                if self._channel:
                    self._connection.post("update_weights", Bucket(session=self._session, pieces=bucket.pieces))
                    self._channel.broadcast(sendable(flat))
            del flat
            progress.advance()
        with self._sync_channel_errors():
            if self._channel:
                finish = FinishWeightUpdate(session=self._session, policy_version=policy_version)
                self._connection.post("finish_weight_update", finish)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None

    def _join(self, response: ConnectResponse) -> Channel:
        device, size = self._world.device, 1 + response.workers
        if device.type == "cpu":
            self._connection.post(
                "init_weight_transfer_engine", InitWeightTransfer(session=self._session, nccl_id=None)
            )
            return GlooChannel(RelayedStore(self._connection, self._session), SENDER, size, response.your_address)
        from hybrid_grpo.rollout.server.nccl import NcclChannel, new_nccl_id

        nccl_id = new_nccl_id()
        self._connection.post("init_weight_transfer_engine", InitWeightTransfer(session=self._session, nccl_id=nccl_id))
        return NcclChannel(nccl_id, SENDER, size, device)

    @contextmanager
    def _sync_channel_errors(self) -> Iterator[None]:
        with self._world.sync_errors():
            try:
                yield
            except RuntimeError as error:
                self.close()
                cause = f"the weight channel failed: {first_line(error)[:200]}"
                raise ServerLost(self._connection.address, cause) from error
