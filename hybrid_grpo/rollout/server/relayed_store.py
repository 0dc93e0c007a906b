"""The trainer's end of the store that the server's workers keep in a private file."""

import time
from collections.abc import Sequence

import torch.distributed as dist

from hybrid_grpo.rollout.server.connection import Connection, ServerLost
from hybrid_grpo.rollout.server.protocol import PATIENCE_SECONDS, Entry

POLL_SECONDS = 0.02


class RelayedStore(dist.Store):
    """The three calls that gloo makes as its ranks meet."""

    def __init__(self, connection: Connection, session: str) -> None:
        super().__init__()
        self._connection, self._session = connection, session

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        self._connection.post("store", Entry(session=self._session, key=key, value=value.hex()))

    def get(self, key: str) -> bytes:
        question, deadline = Entry(session=self._session, key=key), time.monotonic() + PATIENCE_SECONDS
        while (value := Entry.model_validate_json(self._connection.post("store", question)).value) is None:
            if time.monotonic() > deadline:
                raise ServerLost(self._connection.address, "its workers did not join the weight channel")
            time.sleep(POLL_SECONDS)
        return bytes.fromhex(value)

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)
