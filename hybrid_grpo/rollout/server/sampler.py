"""A server as a sampler. It uses no collective and no GPU, so a thread may sample while the main one trains."""

from collections.abc import Sequence
from itertools import batched

from hybrid_grpo.rollout.checks import require_finite
from hybrid_grpo.rollout.replica import Replica
from hybrid_grpo.rollout.sampler import Request, Response
from hybrid_grpo.rollout.server.connection import Connection
from hybrid_grpo.rollout.server.protocol import Collection, Finished, Message, Submission
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.world import World

REQUESTS_PER_POST = 256  # so that no answer waits for thousands to be taken in


class ServerSampler:
    """Each rank is a replica. Requests queue in the server, and hold no thread or connection while they do."""

    def __init__(self, connection: Connection, session: str, world: World) -> None:
        self._connection, self._session = connection, session
        self.replica = Replica(world.rank, world.size, is_leader=True, group=None)
        self.policy_version = 0
        self.in_flight = 0
        self.failure: UserError | None = None

    def submit(self, requests: Sequence[Request]) -> None:
        for some in batched(requests, REQUESTS_PER_POST):
            submission = Submission(
                session=self._session, rank=self.replica.index, policy_version=self.policy_version, requests=some
            )
            self._post("submit", submission)
            self.in_flight += len(some)

    def step(self) -> list[Response]:
        """The server holds its answer back for a moment if nothing has finished."""
        if not self.in_flight:
            return []
        answer = self._post("collect", Collection(session=self._session, rank=self.replica.index))
        responses = Finished.model_validate_json(answer).responses
        self.in_flight -= len(responses)
        return [require_finite(response) for response in responses]

    def _post(self, route: str, message: Message) -> bytes:
        try:
            return self._connection.post(route, message)
        except UserError as error:
            self.failure = error
            raise
