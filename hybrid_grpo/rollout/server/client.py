"""The trainer's side of a rollout server: the connection, the session, and the engine that sends requests."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import batched

import httpx
from pydantic import ValidationError
from transformers import PreTrainedTokenizerBase

from hybrid_grpo.config.engines import KEY_VARIABLE
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError, first_line, show
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.rollout.base import Replica, Request, Response, check_finite
from hybrid_grpo.rollout.server.protocol import (
    HEARTBEAT_SECONDS,
    PREFIX,
    PROTOCOL,
    TIMEOUT_SECONDS,
    Adapter,
    CollectRequest,
    CollectResponse,
    ConnectRequest,
    ConnectResponse,
    Message,
    SessionMessage,
    SubmitRequest,
    comparable_config,
)

RETRY_SECONDS = 0.25
GOODBYE_SECONDS = 2.0

REQUESTS_PER_POST = 256  # so that no reply waits for the server to accept thousands


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class ServerLost(UserError):
    """The server can't be reached, or has failed."""

    def __init__(self, address: Address, cause: str) -> None:
        super().__init__(
            f"Lost the rollout server at {address} ({cause}). Its own output says why. Start it again, and resume "
            "with --resume_from_checkpoint auto."
        )
        self.cause = cause


class ProtocolError(UserError):
    """Something other than a compatible rollout server answered."""

    def __init__(self, address: Address, sign: str) -> None:
        super().__init__(
            f"What listens at {address} is no server for this trainer ({sign}). Start one with `hybrid-grpo rollout`, "
            "of the same version, and check --vllm_server_port."
        )


class Connection:
    """An HTTP connection to a rollout server."""

    def __init__(self, address: Address) -> None:
        self.address = address
        headers = {"Content-Type": "application/json"}
        if address.key:
            headers["Authorization"] = f"Bearer {address.key}"
        try:  # a proxy from the environment would see the key, and may not reach the cluster
            self._client = httpx.Client(base_url=f"http://{address}{PREFIX}", headers=headers, trust_env=False)
        except httpx.InvalidURL as error:
            raise UserError(
                f"--vllm_server_host can't be {address.host!r}. Give a name or an address alone, and the port in "
                "--vllm_server_port."
            ) from error

    def post(self, route: str, message: Message, seconds: float = TIMEOUT_SECONDS) -> bytes:
        """Send a message and return the reply. Raises ServerLost if the server fails, or UserError if it refuses."""
        body = message.model_dump_json(exclude_defaults=True)  # an older server refuses a field that it doesn't know
        try:
            answer = self._client.post(route, content=body, timeout=seconds)
        except httpx.TimeoutException as error:
            raise ServerLost(self.address, f"no answer for {seconds:.0f} seconds") from error
        except httpx.HTTPError as error:
            raise ServerLost(self.address, first_line(error)) from error
        if answer.is_success:
            return answer.content
        server = f"The rollout server at {self.address}"
        match answer.status_code:
            case HTTPStatus.UNAUTHORIZED:
                fault = "has another key" if self.address.key else "wants a key"
                raise UserError(f"{server} {fault}. Set {KEY_VARIABLE} to the one that it was started with.")
            case HTTPStatus.CONFLICT:
                raise UserError(f"{server} {answer.text}")
            case status if answer.is_server_error:
                raise ServerLost(self.address, answer.text[:300].strip() or f"status {status}")
        raise ProtocolError(self.address, f"status {answer.status_code}")

    def close(self) -> None:
        self._client.close()


def connect_request(settings: ResolvedSettings, source: ModelSource, device: str) -> ConnectRequest:
    """Describe this run to the server, which checks that they are compatible."""
    model = settings.model
    alpha = model.lora_scale * model.lora_rank if model.use_rslora else model.lora_alpha
    adapter = Adapter(rank=model.lora_rank, alpha=alpha, targets=model.target_modules)
    assert settings.sampler.vllm_max_model_len
    return ConnectRequest(
        protocol=PROTOCOL,
        config=comparable_config(source),
        step_timeout=settings.server.vllm_server_step_timeout,
        dtype=model.torch_dtype,
        device=device,
        max_model_len=settings.sampler.vllm_max_model_len,
        adapter=adapter if model.tuner_type == "lora" else None,
        router_replay=settings.sampler.router_replay,
    )


def open_session(
    connection: Connection, hello: ConnectRequest, seconds: float, gives_up: Callable[[], bool]
) -> ConnectResponse | None:
    """Open a session, waiting up to `seconds` for the server. Returns None if `gives_up` returns true first."""
    deadline, announced = time.monotonic() + seconds, False
    while not gives_up():
        try:
            return ConnectResponse.model_validate_json(connection.post("hello", hello, TIMEOUT_SECONDS))
        except ValidationError as error:
            raise ProtocolError(connection.address, "its answer makes no sense") from error
        except ServerLost as error:
            if time.monotonic() >= deadline:
                raise UserError(
                    f"No rollout server answered at {connection.address} within {seconds:g} seconds ({error.cause}). "
                    "Start `hybrid-grpo rollout` there, correct --vllm_server_host and --vllm_server_port, or raise "
                    "--vllm_server_timeout."
                ) from error
        if not announced:
            announced = True
            show(f"Waiting up to {seconds:g} seconds for the server at {connection.address}.")
        progress.advance()  # this wait has its own limit
        time.sleep(RETRY_SECONDS)
    return None


class Heartbeat:
    """Tells the server that this trainer is alive, so that the server refuses other trainers."""

    def __init__(self, connection: Connection, session: str) -> None:
        self._connection, self._message = connection, SessionMessage(session=session)
        self._ended = threading.Event()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def end(self) -> None:
        """End the session, which frees the server for the next trainer at once."""
        self._ended.set()
        with suppress(UserError):
            self._connection.post("goodbye", self._message, GOODBYE_SECONDS)

    def _beat(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            with suppress(UserError, RuntimeError):  # the next real call reports it; a closed client raises the second
                self._connection.post("heartbeat", self._message)


class ServerSampler:
    """A sampler that sends its requests to a rollout server. Each rank is its own replica.

    Requests queue in the server, and hold no thread or connection while they wait.
    """

    def __init__(self, connection: Connection, session: str, world: World) -> None:
        self._connection, self._session = connection, session
        self.replica = Replica(world.rank, world.size, is_leader=True, group=None, is_remote=True)
        self.policy_version = 0
        self.in_flight = 0
        self.failure: UserError | None = None

    def submit(self, requests: Sequence[Request]) -> None:
        for chunk in batched(requests, REQUESTS_PER_POST):
            submission = SubmitRequest(
                session=self._session, rank=self.replica.index, policy_version=self.policy_version, requests=chunk
            )
            self._post("submit", submission)
            self.in_flight += len(chunk)

    def step(self) -> list[Response]:
        """Return the finished requests. If there are none, the server waits a moment before it replies."""
        return self._collect("collect")

    def pause(self) -> list[Response]:
        responses = []
        while self.in_flight:
            responses += self._collect("pause")
        return responses

    def use_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Do nothing: the server finds stop words with the tokenizer of its own --model."""

    def abort(self) -> None:
        """Forget the requests in flight. The server cancels them when the session ends, which must come next."""
        self.in_flight = 0

    def _collect(self, route: str) -> list[Response]:
        if not self.in_flight:
            return []
        answer = self._post(route, CollectRequest(session=self._session, rank=self.replica.index))
        responses = CollectResponse.model_validate_json(answer).responses
        self.in_flight -= len(responses)
        return [check_finite(response) for response in responses]

    def _post(self, route: str, message: Message) -> bytes:
        try:
            return self._connection.post(route, message)
        except UserError as error:
            self.failure = error
            raise
