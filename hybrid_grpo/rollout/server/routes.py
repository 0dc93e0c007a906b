"""The server's routes for a trainer: its session, its requests and its weight updates."""

import asyncio
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from http import HTTPStatus
from itertools import count
from pathlib import Path
from secrets import compare_digest, token_hex
from typing import Any

import fastapi
import torch.distributed as dist
from fastapi import APIRouter, FastAPI
from fastapi.responses import PlainTextResponse
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest, WeightTransferUpdateRequest
from vllm.inputs import tokens_input

from hybrid_grpo.errors import UserError, first_line
from hybrid_grpo.rollout.base import Request, Response
from hybrid_grpo.rollout.server import protocol
from hybrid_grpo.rollout.server.protocol import LEASE_SECONDS, Adapter, ServerInfo, TensorRows
from hybrid_grpo.rollout.vllm.engine import response_of, sampling_parameters
from hybrid_grpo.rollout.vllm.weights import POLICY_ADAPTER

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


# How long a collection waits for a first response. An episode can't submit its next turn meanwhile, so the wait starts
# short. It doubles while nothing finishes, because every poll takes time from a trainer that is in its update.
SHORTEST_HOLD, LONGEST_HOLD = 0.05, 0.8
PROBE_SECONDS = 1.0


class Unavailable(Exception):
    """The server can't sample just now. The message is a cause, in a few words."""


class Generations:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._numbers = count()
        self._holds: dict[int, float] = {}  # by rank, in seconds
        self._running: set[asyncio.Task[None]] = set()
        self._done: defaultdict[int, asyncio.Queue[Response | Exception]] = defaultdict(asyncio.Queue)
        self._probe: asyncio.Task[Any] | None = None
        self._probed_at = 0.0

    def submit(self, rank: int, requests: Sequence[Request], with_adapter: bool) -> None:
        for request in requests:
            task = asyncio.create_task(self._generate(request, with_adapter, self._done[rank]))
            self._running.add(task)
            task.add_done_callback(self._running.discard)

    async def collect(self, rank: int, step_timeout: float) -> list[Response]:
        self._require_moving(step_timeout)
        done, outcomes = self._done[rank], []
        hold = self._holds.pop(rank, SHORTEST_HOLD)
        try:
            outcomes.append(await asyncio.wait_for(done.get(), hold))
        except TimeoutError:
            self._holds[rank] = min(2 * hold, LONGEST_HOLD)
        outcomes += [done.get_nowait() for _ in range(done.qsize())]
        if error := next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None):
            raise Unavailable(f"vLLM failed: {first_line(error)}")
        return [outcome for outcome in outcomes if isinstance(outcome, Response)]

    async def abandon(self) -> None:
        """vLLM aborts a request whose task is cancelled."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self._done.clear()

    async def _generate(self, request: Request, with_adapter: bool, done: asyncio.Queue[Response | Exception]) -> None:
        prompt, adapter = tokens_input(list(request.prompt_ids)), POLICY_ADAPTER if with_adapter else None
        try:
            parameters, name = sampling_parameters(request), str(next(self._numbers))
            outputs = self._engine.generate(prompt, parameters, name, lora_request=adapter)
            (output,) = [output async for output in outputs]
            done.put_nowait(replace(response_of(output, output.metrics.num_preemptions), request_id=request.id))
        except Exception as error:
            done.put_nowait(error)

    def _require_moving(self, step_timeout: float) -> None:
        """A completion may take any time, but the engine answers a question between any two of its steps."""
        waited = time.monotonic() - self._probed_at
        if self._probe is not None and not self._probe.done():
            if waited > step_timeout:
                raise Unavailable(f"vLLM has hung for longer than --vllm_server_step_timeout {step_timeout:g}")
        elif waited > PROBE_SECONDS:
            self._probe, self._probed_at = asyncio.create_task(self._engine.get_weight_version()), time.monotonic()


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

    async def receive(self, pieces: Sequence[TensorRows]) -> None:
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


ROUTES = (
    *("hello", "heartbeat", "goodbye", "submit", "collect", "store"),
    *("init_weight_transfer_engine", "start_weight_update", "update_weights", "finish_weight_update"),
)


class TrainerRoutes:
    def __init__(self, offer: ServerInfo, updates: Updates, generations: Generations) -> None:
        self._offer, self._updates, self._generations = offer, updates, generations
        self._lease, self._turn = Lease(), asyncio.Lock()
        self._needs: protocol.ConnectRequest  # of the trainer that has the lease

    def attach(self, app: FastAPI) -> None:
        router = APIRouter(prefix=protocol.PREFIX)
        for name in ROUTES:
            router.add_api_route(f"/{name}", getattr(self, name), methods=["POST"])
        app.include_router(router)
        app.add_exception_handler(UserError, lambda _, error: PlainTextResponse(str(error), HTTPStatus.CONFLICT))
        unavailable = HTTPStatus.SERVICE_UNAVAILABLE
        app.add_exception_handler(Unavailable, lambda _, error: PlainTextResponse(str(error), unavailable))

    async def hello(self, hello: protocol.ConnectRequest, request: fastapi.Request) -> protocol.ConnectResponse:
        self._offer.check(hello)
        await self._lease.until_free()
        if self._turn.locked() or self._updates.is_busy:
            raise Unavailable("it still waits for the last trainer's weights")
        assert request.client is not None
        async with self._turn:
            session, self._needs = self._lease.grant(request.client.host), hello
            await self._forget_trainer()
        print(f"A trainer at {request.client.host} has taken the server.", file=sys.stderr)
        return protocol.ConnectResponse(session=session, workers=self._offer.workers, your_address=request.client.host)

    async def heartbeat(self, ticket: protocol.SessionMessage) -> None:
        self._lease.renew(ticket.session)

    async def goodbye(self, ticket: protocol.SessionMessage) -> None:
        async with self._alone(ticket):
            self._lease.release()
            await self._forget_trainer()
        print("The trainer has left.", file=sys.stderr)

    async def submit(self, submission: protocol.SubmitRequest) -> None:
        self._lease.renew(submission.session)
        if submission.policy_version != self._updates.policy_version:
            raise UserError(f"does not hold all the weights of policy version {submission.policy_version}.")
        self._generations.submit(submission.rank, submission.requests, with_adapter=self._needs.adapter is not None)

    async def collect(self, collection: protocol.CollectRequest) -> fastapi.Response:
        self._lease.renew(collection.session)
        responses = await self._generations.collect(collection.rank, self._needs.step_timeout)
        finished = protocol.CollectResponse(responses=tuple(responses))
        return fastapi.Response(
            finished.model_dump_json(), media_type="application/json"
        )  # FastAPI's encoder refuses NaN

    async def store(self, entry: protocol.StoreEntry) -> protocol.StoreEntry:
        self._lease.renew(entry.session)
        value = self._updates.relay(entry.key, None if entry.value is None else bytes.fromhex(entry.value))
        return entry.model_copy(update={"value": None if value is None else value.hex()})

    async def init_weight_transfer_engine(self, join: protocol.InitWeightTransfer, request: fastapi.Request) -> None:
        async with self._alone(join):
            await self._updates.join(self._needs.adapter, join.nccl_id, address=request.scope["server"][0])

    async def start_weight_update(self, ticket: protocol.SessionMessage) -> None:
        async with self._alone(ticket):
            await self._updates.start()

    async def update_weights(self, bucket: protocol.Bucket) -> None:
        async with self._alone(bucket):
            await self._updates.receive(bucket.pieces)

    async def finish_weight_update(self, finish: protocol.FinishWeightUpdate) -> None:
        async with self._alone(finish):
            await self._updates.finish(finish.policy_version)

    @asynccontextmanager
    async def _alone(self, ticket: protocol.SessionMessage) -> AsyncIterator[None]:
        async with self._turn:
            self._lease.renew(ticket.session)
            yield

    async def _forget_trainer(self) -> None:
        await self._generations.abandon()
        await self._updates.forget_trainer()
