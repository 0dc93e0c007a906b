"""One trainer at a time has the server."""

import asyncio
import time
from secrets import compare_digest, token_hex

from hybrid_grpo.rollout.server.protocol import LEASE_SECONDS
from hybrid_grpo.runtime.errors import UserError

POLL_SECONDS = 0.1


class Lease:
    """It never runs out by itself: a trainer that was only held up carries on, unless another has come meanwhile."""

    def __init__(self) -> None:
        self._session: str | None = None
        self._holder, self._heard_at = "", 0.0

    async def until_free(self) -> None:
        """Refuses if the holder shows a sign of life first."""
        heard_at = self._heard_at
        while self._session is not None:
            if self._heard_at != heard_at:
                raise UserError(
                    f"is in use by a trainer at {self._holder}, and holds one set of weights. Wait for that run to "
                    "end, or start a second server with another --port."
                )
            if time.monotonic() > heard_at + LEASE_SECONDS:
                return
            await asyncio.sleep(POLL_SECONDS)

    def grant(self, holder: str) -> str:
        self._session, self._holder, self._heard_at = token_hex(16), holder, time.monotonic()
        return self._session

    def renew(self, session: str) -> None:
        if self._session is None or not compare_digest(session.encode(), self._session.encode()):
            raise UserError(
                "no longer holds this run's weights: it was started anew, or another trainer took it over. Carry on "
                "with --resume_from_checkpoint auto once it is free."
            )
        self._heard_at = time.monotonic()

    def release(self) -> None:
        self._session = None
