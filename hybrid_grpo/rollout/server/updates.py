"""The server's side of a weight update. vLLM is paused from its start until every worker has all of it."""

import asyncio
from collections.abc import Coroutine, Sequence
from pathlib import Path
from secrets import token_hex
from typing import Any

import torch.distributed as dist
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest

from hybrid_grpo.rollout.server.protocol import Adapter, Piece
from hybrid_grpo.runtime.errors import UserError


class Updates:
    """A call that waits for the trainer's broadcast is only begun, so that the trainer needs no thread to send it."""

    def __init__(self, engine: Any, scratch: Path) -> None:
        self._engine, self._scratch = engine, scratch
        self._begun: asyncio.Task[None] | None = None
        self._store: dist.Store | None = None
        self._is_open = False
        self.policy_version: int | None = None  # None unless the weights are whole, and the present trainer's

    @property
    def is_busy(self) -> bool:
        return self._begun is not None and not self._begun.done()

    async def forget_trainer(self) -> None:
        """After an update that was cut short, vLLM stays paused until the next trainer has sent everything."""
        self.policy_version, self._store = None, None
        await self._close()
        await self._engine.shutdown_weight_transfer_engine()

    async def join(self, adapter: Adapter | None, nccl_id: str | None, address: str) -> None:
        await self._pause()  # the workers clear the last trainer's adapter
        await self._close()
        store_file = str(self._scratch / token_hex(8))
        self._store = dist.FileStore(store_file)
        meeting = {"adapter": adapter and adapter.model_dump(), "nccl_id": nccl_id, "address": address}
        request = WeightTransferInitRequest(meeting | {"store_file": store_file})
        self._begin(self._engine.init_weight_transfer_engine(request))

    def relay(self, key: str, value: bytes | None) -> bytes | None:
        """Sets the key if there is a value. Returns the value that it has."""
        store: Any = self._joined()
        if value is not None:
            store.set(key, value)
        return store.get(key) if store.check([key]) else None

    async def start(self) -> None:
        self._joined()
        await self._close()
        await self._pause()
        await self._engine.start_weight_update()
        self._is_open = True

    async def receive(self, pieces: Sequence[Piece]) -> None:
        await self._settle_in_update()
        self._begin(self._engine.update_weights(WeightTransferUpdateRequest({"pieces": pieces})))

    async def finish(self, policy_version: int) -> None:
        await self._settle_in_update()
        await self._close()
        if fault := next(filter(None, await self._engine.collective_rpc("weight_transfer_fault")), None):
            raise UserError(f"did not get the whole update ({fault}). Carry on with --resume_from_checkpoint auto.")
        await self._engine.resume_generation()
        self.policy_version = policy_version

    async def _pause(self) -> None:
        """Also aborts what other clients have in flight, and forgets all that the old weights computed."""
        self.policy_version = None
        await self._engine.pause_generation(mode="abort", clear_cache=True)

    def _joined(self) -> dist.Store:
        if self._store is None:
            raise UserError("has no weight channel to this trainer.")
        return self._store

    def _begin(self, call: Coroutine[Any, Any, None]) -> None:
        self._begun = asyncio.create_task(call)

    async def _settle(self) -> None:
        if self._begun is not None:
            await self._begun
            self._begun = None

    async def _settle_in_update(self) -> None:
        await self._settle()
        if not self._is_open:
            raise UserError("has no weight update under way.")

    async def _close(self) -> None:
        await self._settle()
        if self._is_open:
            self._is_open = False
            await self._engine.finish_weight_update()
