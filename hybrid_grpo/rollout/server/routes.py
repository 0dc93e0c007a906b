"""The server's routes for a trainer: its session, its requests and its weight updates."""

import asyncio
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

from hybrid_grpo.errors import UserError, first_line, show
from hybrid_grpo.rollout.base import Request, Response
from hybrid_grpo.rollout.server import protocol
from hybrid_grpo.rollout.server.protocol import LEASE_SECONDS, Adapter, ServerInfo, TensorRows
from hybrid_grpo.rollout.vllm.engine import response_of, sampling_parameters
from hybrid_grpo.rollout.vllm.weights import POLICY_ADAPTER

POLL_SECONDS = 0.1
# Seconds that /collect waits for a first response. An episode can't submit its next turn meanwhile, so the wait starts
# short. It doubles while nothing finishes, because every poll takes time from a trainer that is in its update.
MIN_POLL_WAIT, MAX_POLL_WAIT = 0.05, 0.8
ROUTES = (
    *("hello", "heartbeat", "goodbye", "submit", "collect", "pause", "store"),
    *("init_weight_transfer_engine", "start_weight_update", "update_weights", "finish_weight_update"),
)
PROBE_SECONDS = 1.0


class Lease:
    """One trainer's exclusive use of the server.

    It never expires by itself: a trainer that was only delayed continues, unless another has connected meanwhile.
    """

    def __init__(self) -> None:
        self._session: str | None = None
        self._holder, self._renewed_at = "", 0.0

    async def wait_until_free(self) -> None:
        """Wait until the holder leaves or has been silent for LEASE_SECONDS. Raises UserError if it renews first."""
        renewed_at = self._renewed_at
        while self._session is not None:
            if self._renewed_at != renewed_at:
                raise UserError(
                    f"is in use by a trainer at {self._holder}, and holds one set of weights. Wait for that run to "
                    "end, or start a second server with another --port."
                )
            if time.monotonic() > renewed_at + LEASE_SECONDS:
                return
            await asyncio.sleep(POLL_SECONDS)

    def grant(self, holder: str) -> str:
        self._session, self._holder, self._renewed_at = token_hex(16), holder, time.monotonic()
        return self._session

    def renew(self, session: str) -> None:
        if self._session is None or not compare_digest(session.encode(), self._session.encode()):
            raise UserError(
                "no longer holds this run's weights: it was restarted, or another trainer took it over. Resume "
                "with --resume_from_checkpoint auto once it is free."
            )
        self._renewed_at = time.monotonic()

    def release(self) -> None:
        self._session = None


class Unavailable(Exception):
    """The server can't sample at the moment. The message gives the cause in a few words."""


class RequestTracker:
    """The requests in flight, and each trainer rank's queue of finished responses."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._numbers = count()
        self._poll_waits: dict[int, float] = {}  # by rank, in seconds
        self._running: dict[asyncio.Task[None], tuple[int, str]] = {}  # each with its rank, and its name in vLLM
        self._paused: set[str] = set()
        self._done: defaultdict[int, asyncio.Queue[Response | Exception]] = defaultdict(asyncio.Queue)
        self._probe: asyncio.Task[Any] | None = None
        self._probed_at = 0.0

    def submit(self, rank: int, requests: Sequence[Request], with_adapter: bool) -> None:
        for request in requests:
            name = str(next(self._numbers))
            task = asyncio.create_task(self._generate(request, name, with_adapter, self._done[rank]))
            self._running[task] = rank, name
            task.add_done_callback(self._running.pop)

    async def pause(self, rank: int) -> None:
        """Make the rank's requests respond with the tokens that they have. One that vLLM has yet to accept runs on."""
        names = [name for owner, name in self._running.values() if owner == rank]
        self._paused.update(names)
        await self._engine.abort(names)

    async def collect(self, rank: int, step_timeout: float) -> list[Response]:
        """Return the rank's finished responses, waiting briefly if there are none yet."""
        self._check_engine_responds(step_timeout)
        done, results = self._done[rank], []
        wait = self._poll_waits.pop(rank, MIN_POLL_WAIT)
        try:
            results.append(await asyncio.wait_for(done.get(), wait))
        except TimeoutError:
            self._poll_waits[rank] = min(2 * wait, MAX_POLL_WAIT)
        results += [done.get_nowait() for _ in range(done.qsize())]
        if error := next((result for result in results if isinstance(result, Exception)), None):
            raise Unavailable(f"vLLM failed: {first_line(error)}")
        return [result for result in results if isinstance(result, Response)]

    async def abort_all(self) -> None:
        """Cancel every request's task, which makes vLLM abort the request."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self._done.clear()

    async def _generate(
        self, request: Request, name: str, with_adapter: bool, done: asyncio.Queue[Response | Exception]
    ) -> None:
        prompt, adapter = tokens_input(list(request.prompt_ids)), POLICY_ADAPTER if with_adapter else None
        try:
            outputs = self._engine.generate(prompt, sampling_parameters(request), name, lora_request=adapter)
            (output,) = [output async for output in outputs]
            response = response_of(output, output.metrics.num_preemptions, paused=name in self._paused)
            done.put_nowait(replace(response, request_id=request.id))
        except Exception as error:
            done.put_nowait(error)
        finally:
            self._paused.discard(name)

    def _check_engine_responds(self, step_timeout: float) -> None:
        """Raise Unavailable if vLLM has hung. A completion may take long, but vLLM answers a probe between steps."""
        waited = time.monotonic() - self._probed_at
        if self._probe is not None and not self._probe.done():
            if waited > step_timeout:
                raise Unavailable(f"vLLM has hung for longer than --vllm_server_step_timeout {step_timeout:g}")
        elif waited > PROBE_SECONDS:
            self._probe, self._probed_at = asyncio.create_task(self._engine.get_weight_version()), time.monotonic()


class WeightUpdater:
    """The server's side of a weight update.

    A call that waits for the trainer's broadcast runs in the background. Its route returns at once, so the trainer can
    then broadcast from the same thread.
    """

    def __init__(self, engine: Any, scratch: Path) -> None:
        self._engine, self._scratch = engine, scratch
        self._pending: asyncio.Task[None] | None = None
        self._store: dist.Store | None = None
        self._in_update = False
        self.policy_version: int | None = None  # None unless the current trainer's weights have fully arrived

    @property
    def is_busy(self) -> bool:
        return self._pending is not None and not self._pending.done()

    async def forget_trainer(self) -> None:
        """Leave the weight channel. After an interrupted update, vLLM stays paused until another is complete."""
        self.policy_version, self._store = None, None
        await self._end_update()
        await self._engine.shutdown_weight_transfer_engine()

    async def join(self, adapter: Adapter | None, nccl_id: str | None, address: str) -> None:
        """Make the workers join a new trainer's weight channel."""
        await self._pause()  # the workers clear the last trainer's adapter
        await self._end_update()
        store_file = str(self._scratch / token_hex(8))
        self._store = dist.FileStore(store_file)
        init_info = {"adapter": adapter and adapter.model_dump(), "nccl_id": nccl_id, "address": address}
        request = WeightTransferInitRequest(init_info | {"store_file": store_file})
        self._start_call(self._engine.init_weight_transfer_engine(request))

    def relay(self, key: str, value: bytes | None) -> bytes | None:
        """Set the store's `key` if there is a `value`, and return the value that the key now has."""
        store: Any = self._get_store()
        if value is not None:
            store.set(key, value)
        return store.get(key) if store.check([key]) else None

    async def start(self) -> None:
        self._get_store()
        await self._end_update()
        await self._pause()
        await self._engine.start_weight_update()
        self._in_update = True

    async def receive(self, pieces: Sequence[TensorRows]) -> None:
        await self._wait_for_call_in_update()
        self._start_call(self._engine.update_weights(WeightTransferUpdateRequest({"pieces": pieces})))

    async def finish(self, policy_version: int) -> None:
        await self._wait_for_call_in_update()
        await self._end_update()
        if fault := next(filter(None, await self._engine.collective_rpc("weight_transfer_fault")), None):
            raise UserError(f"did not get the whole update ({fault}). Resume with --resume_from_checkpoint auto.")
        await self._engine.resume_generation()
        self.policy_version = policy_version

    async def _pause(self) -> None:
        """Pause vLLM, abort all clients' requests, and clear the prefix cache that the old weights computed."""
        self.policy_version = None
        await self._engine.pause_generation(mode="abort", clear_cache=True)

    def _get_store(self) -> dist.Store:
        if self._store is None:
            raise UserError("has no weight channel to this trainer.")
        return self._store

    def _start_call(self, call: Coroutine[Any, Any, None]) -> None:
        self._pending = asyncio.create_task(call)

    async def _wait_for_call(self) -> None:
        if self._pending is not None:
            await self._pending
            self._pending = None

    async def _wait_for_call_in_update(self) -> None:
        await self._wait_for_call()
        if not self._in_update:
            raise UserError("has no weight update under way.")

    async def _end_update(self) -> None:
        await self._wait_for_call()
        if self._in_update:
            self._in_update = False
            await self._engine.finish_weight_update()


class TrainerRoutes:
    """The handlers under /trainer. Each route's path is the name of its method."""

    def __init__(self, info: ServerInfo, updates: WeightUpdater, requests: RequestTracker) -> None:
        self._info, self._updates, self._requests = info, updates, requests
        self._lease, self._lock = Lease(), asyncio.Lock()
        self._trainer: protocol.ConnectRequest  # of the trainer that has the lease

    def attach(self, app: FastAPI) -> None:
        router = APIRouter(prefix=protocol.PREFIX)
        for name in ROUTES:
            router.add_api_route(f"/{name}", getattr(self, name), methods=["POST"])
        app.include_router(router)
        app.add_exception_handler(UserError, lambda _, error: PlainTextResponse(str(error), HTTPStatus.CONFLICT))
        unavailable = HTTPStatus.SERVICE_UNAVAILABLE
        app.add_exception_handler(Unavailable, lambda _, error: PlainTextResponse(str(error), unavailable))

    async def hello(self, hello: protocol.ConnectRequest, request: fastapi.Request) -> protocol.ConnectResponse:
        self._info.check(hello)
        await self._lease.wait_until_free()
        if self._lock.locked() or self._updates.is_busy:
            raise Unavailable("it still waits for the last trainer's weights")
        assert request.client is not None
        async with self._lock:
            session, self._trainer = self._lease.grant(request.client.host), hello
            await self._forget_trainer()
        show(f"A trainer at {request.client.host} has taken the server.")
        return protocol.ConnectResponse(session=session, workers=self._info.workers, your_address=request.client.host)

    async def heartbeat(self, message: protocol.SessionMessage) -> None:
        self._lease.renew(message.session)

    async def goodbye(self, message: protocol.SessionMessage) -> None:
        async with self._exclusive(message):
            self._lease.release()
            await self._forget_trainer()
        show("The trainer has left.")

    async def submit(self, submission: protocol.SubmitRequest) -> None:
        self._lease.renew(submission.session)
        if submission.policy_version != self._updates.policy_version:
            raise UserError(f"does not hold all the weights of policy version {submission.policy_version}.")
        self._requests.submit(submission.rank, submission.requests, with_adapter=self._trainer.adapter is not None)

    async def collect(self, collection: protocol.CollectRequest) -> fastapi.Response:
        self._lease.renew(collection.session)
        responses = await self._requests.collect(collection.rank, self._trainer.step_timeout)
        finished = protocol.CollectResponse(responses=tuple(responses))
        # Encoded here, because FastAPI's encoder refuses NaN.
        return fastapi.Response(finished.model_dump_json(), media_type="application/json")

    async def pause(self, collection: protocol.CollectRequest) -> fastapi.Response:
        self._lease.renew(collection.session)
        await self._requests.pause(collection.rank)
        return await self.collect(collection)

    async def store(self, entry: protocol.StoreEntry) -> protocol.StoreEntry:
        self._lease.renew(entry.session)
        value = self._updates.relay(entry.key, None if entry.value is None else bytes.fromhex(entry.value))
        return entry.model_copy(update={"value": None if value is None else value.hex()})

    async def init_weight_transfer_engine(self, join: protocol.InitWeightTransfer, request: fastapi.Request) -> None:
        async with self._exclusive(join):
            await self._updates.join(self._trainer.adapter, join.nccl_id, address=request.scope["server"][0])

    async def start_weight_update(self, message: protocol.SessionMessage) -> None:
        async with self._exclusive(message):
            await self._updates.start()

    async def update_weights(self, bucket: protocol.Bucket) -> None:
        async with self._exclusive(bucket):
            await self._updates.receive(bucket.pieces)

    async def finish_weight_update(self, finish: protocol.FinishWeightUpdate) -> None:
        async with self._exclusive(finish):
            await self._updates.finish(finish.policy_version)

    @asynccontextmanager
    async def _exclusive(self, message: protocol.SessionMessage) -> AsyncIterator[None]:
        async with self._lock:
            self._lease.renew(message.session)
            yield

    async def _forget_trainer(self) -> None:
        await self._requests.abort_all()
        await self._updates.forget_trainer()
