"""Stands before every route. vLLM's own key guards only those under /v1 and a few more."""

from http import HTTPStatus
from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from hybrid_grpo.rollout.server.protocol import PREFIX

HEALTH = "/health"
# Of vLLM's routes, those that change nothing. Others could resume it amid an update, load files or call its workers.
OFFERED = ("/version", "/metrics", "/v1/models", "/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize")


class Guard:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = None if scope["type"] == "lifespan" else self._refusal(scope["path"], Headers(scope=scope))
        answer = self._app if status is None else JSONResponse({"error": status.phrase}, status)
        await answer(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> HTTPStatus | None:
        if path == HEALTH:
            return None
        if self._key is not None:
            scheme, _, given = headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not compare_digest(given.encode(), self._key.encode()):
                return HTTPStatus.UNAUTHORIZED
        elif "Origin" in headers:  # a web page, which can reach loopback through a browser on this machine
            return HTTPStatus.FORBIDDEN
        return None if path in OFFERED or path.startswith(f"{PREFIX}/") else HTTPStatus.NOT_FOUND
