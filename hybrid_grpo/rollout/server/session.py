"""A trainer's hold on a server, which its main rank takes and keeps."""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.rollout.server.connection import Connection, ServerLost, Stranger
from hybrid_grpo.rollout.server.protocol import (
    HEARTBEAT_SECONDS,
    PATIENCE_SECONDS,
    PROTOCOL,
    Adapter,
    Hello,
    Ticket,
    Welcome,
    comparable_config,
)
from hybrid_grpo.runtime import progress
from hybrid_grpo.runtime.errors import UserError

RETRY_SECONDS = 0.25
GOODBYE_SECONDS = 2.0


def hello_of(settings: Settings, source: ModelSource, device: str) -> Hello:
    model = settings.model
    adapter = Adapter(rank=model.lora_rank, alpha=model.lora_alpha, targets=model.target_modules)
    assert settings.sampler.vllm_max_model_len
    return Hello(
        protocol=PROTOCOL,
        config=comparable_config(source),
        step_timeout=settings.server.vllm_server_step_timeout,
        dtype=str(model.torch_dtype),
        device=device,
        max_model_len=settings.sampler.vllm_max_model_len,
        adapter=adapter if model.tuner_type == "lora" else None,
        router_replay=settings.sampler.router_replay,
    )


def shake_hands(connection: Connection, hello: Hello, seconds: float, gives_up: Callable[[], bool]) -> Welcome | None:
    """Waits up to `seconds` for the server. None if `gives_up` says so first."""
    deadline, announced = time.monotonic() + seconds, False
    while not gives_up():
        try:
            return Welcome.model_validate_json(connection.post("hello", hello, PATIENCE_SECONDS))
        except ValidationError as error:
            raise Stranger(connection.address, "its answer makes no sense") from error
        except ServerLost as error:
            if time.monotonic() >= deadline:
                raise UserError(
                    f"No sampling server answered at {connection.address} within {seconds:g} seconds ({error.cause}). "
                    "Start `hybrid-grpo rollout` there, correct --vllm_server_host and --vllm_server_port, or raise "
                    "--vllm_server_timeout."
                ) from error
        if not announced:
            announced = True
            print(f"Waiting up to {seconds:g} seconds for the server at {connection.address}.", file=sys.stderr)
        progress.advance()  # this wait has its own limit
        time.sleep(RETRY_SECONDS)
    return None


class Heartbeat:
    """Tells the server that this trainer lives, so that it refuses any other."""

    def __init__(self, connection: Connection, session: str) -> None:
        self._connection, self._ticket = connection, Ticket(session=session)
        self._ended = threading.Event()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def end(self) -> None:
        """Frees the server at once for the next trainer."""
        self._ended.set()
        with suppress(UserError):
            self._connection.post("goodbye", self._ticket, GOODBYE_SECONDS)

    def _beat(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            with suppress(UserError, RuntimeError):  # the next real call reports it; a closed client raises the second
                self._connection.post("heartbeat", self._ticket)
