"""A rank's HTTP connection to the server. Any thread may use it."""

from dataclasses import dataclass, field
from http import HTTPStatus

import httpx

from hybrid_grpo.config.server import KEY_VARIABLE
from hybrid_grpo.rollout.server.protocol import PATIENCE_SECONDS, PREFIX, Message
from hybrid_grpo.runtime.errors import UserError, first_line


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    key: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class ServerLost(UserError):
    def __init__(self, address: Address, cause: str) -> None:
        super().__init__(
            f"Lost the sampling server at {address} ({cause}). Its own output says why. Start it again, and carry on "
            "with --resume_from_checkpoint auto."
        )
        self.cause = cause


class Stranger(UserError):
    def __init__(self, address: Address, sign: str) -> None:
        super().__init__(
            f"What listens at {address} is no server for this trainer ({sign}). Start one with `hybrid-grpo rollout`, "
            "of the same version, and check --vllm_server_port."
        )


class Connection:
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

    def post(self, route: str, message: Message, seconds: float = PATIENCE_SECONDS) -> bytes:
        """Raises ServerLost if the server can't answer, and another UserError if it won't."""
        try:
            answer = self._client.post(route, content=message.model_dump_json(), timeout=seconds)
        except httpx.TimeoutException as error:
            raise ServerLost(self.address, f"no answer for {seconds:.0f} seconds") from error
        except httpx.HTTPError as error:
            raise ServerLost(self.address, first_line(error)) from error
        if answer.is_success:
            return answer.content
        server = f"The sampling server at {self.address}"
        match answer.status_code:
            case HTTPStatus.UNAUTHORIZED:
                fault = "has another key" if self.address.key else "wants a key"
                raise UserError(f"{server} {fault}. Set {KEY_VARIABLE} to the one that it was started with.")
            case HTTPStatus.CONFLICT:
                raise UserError(f"{server} {answer.text}")
            case status if answer.is_server_error:
                raise ServerLost(self.address, answer.text[:300].strip() or f"status {status}")
        raise Stranger(self.address, f"status {answer.status_code}")

    def close(self) -> None:
        self._client.close()
