"""The routes that a trainer uses."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from hybrid_grpo.rollout.server import protocol
from hybrid_grpo.rollout.server.generations import Generations, Unavailable
from hybrid_grpo.rollout.server.lease import Lease
from hybrid_grpo.rollout.server.offer import Offer
from hybrid_grpo.rollout.server.updates import Updates
from hybrid_grpo.runtime.errors import UserError

ROUTES = (
    *("hello", "heartbeat", "goodbye", "submit", "collect", "store"),
    *("init_weight_transfer_engine", "start_weight_update", "update_weights", "finish_weight_update"),
)


class TrainerRoutes:
    def __init__(self, offer: Offer, updates: Updates, generations: Generations) -> None:
        self._offer, self._updates, self._generations = offer, updates, generations
        self._lease, self._turn = Lease(), asyncio.Lock()
        self._needs: protocol.Hello  # of the trainer that has the lease

    def attach(self, app: FastAPI) -> None:
        router = APIRouter(prefix=protocol.PREFIX)
        for name in ROUTES:
            router.add_api_route(f"/{name}", getattr(self, name), methods=["POST"])
        app.include_router(router)
        app.add_exception_handler(UserError, lambda _, error: PlainTextResponse(str(error), HTTPStatus.CONFLICT))
        unavailable = HTTPStatus.SERVICE_UNAVAILABLE
        app.add_exception_handler(Unavailable, lambda _, error: PlainTextResponse(str(error), unavailable))

    async def hello(self, hello: protocol.Hello, request: Request) -> protocol.Welcome:
        self._offer.check(hello)
        await self._lease.until_free()
        if self._turn.locked() or self._updates.is_busy:
            raise Unavailable("it still waits for the last trainer's weights")
        assert request.client is not None
        async with self._turn:
            session, self._needs = self._lease.grant(request.client.host), hello
            await self._forget_trainer()
        print(f"A trainer at {request.client.host} has taken the server.", file=sys.stderr)
        return protocol.Welcome(session=session, workers=self._offer.workers, your_address=request.client.host)

    async def heartbeat(self, ticket: protocol.Ticket) -> None:
        self._lease.renew(ticket.session)

    async def goodbye(self, ticket: protocol.Ticket) -> None:
        async with self._alone(ticket):
            self._lease.release()
            await self._forget_trainer()
        print("The trainer has left.", file=sys.stderr)

    async def submit(self, submission: protocol.Submission) -> None:
        self._lease.renew(submission.session)
        if submission.policy_version != self._updates.policy_version:
            raise UserError(f"does not hold all the weights of policy version {submission.policy_version}.")
        self._generations.submit(submission.rank, submission.requests, with_adapter=self._needs.adapter is not None)

    async def collect(self, collection: protocol.Collection) -> Response:
        self._lease.renew(collection.session)
        responses = await self._generations.collect(collection.rank, self._needs.step_timeout)
        finished = protocol.Finished(responses=tuple(responses))
        return Response(finished.model_dump_json(), media_type="application/json")  # FastAPI's encoder refuses NaN

    async def store(self, entry: protocol.Entry) -> protocol.Entry:
        self._lease.renew(entry.session)
        value = self._updates.relay(entry.key, None if entry.value is None else bytes.fromhex(entry.value))
        return entry.model_copy(update={"value": None if value is None else value.hex()})

    async def init_weight_transfer_engine(self, join: protocol.Join, request: Request) -> None:
        async with self._alone(join):
            await self._updates.join(self._needs.adapter, join.nccl_id, address=request.scope["server"][0])

    async def start_weight_update(self, ticket: protocol.Ticket) -> None:
        async with self._alone(ticket):
            await self._updates.start()

    async def update_weights(self, bucket: protocol.Bucket) -> None:
        async with self._alone(bucket):
            await self._updates.receive(bucket.pieces)

    async def finish_weight_update(self, finish: protocol.Finish) -> None:
        async with self._alone(finish):
            await self._updates.finish(finish.policy_version)

    @asynccontextmanager
    async def _alone(self, ticket: protocol.Ticket) -> AsyncIterator[None]:
        async with self._turn:
            self._lease.renew(ticket.session)
            yield

    async def _forget_trainer(self) -> None:
        await self._generations.abandon()
        await self._updates.forget_trainer()
