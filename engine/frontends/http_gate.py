"""What an HTTP request passes before its route: the key, and the bound on the queue."""

import secrets
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ..request import SpoutError
from ..settings import Settings
from .openai.shapes import error_body


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._key = settings.api_key.get_secret_value().encode() if settings.api_key else None
        self._free = settings.max_concurrency + settings.max_queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif self._key and scope["path"] != "/health" and not self._has_key(scope):
            message = "Send the API key as 'Authorization: Bearer KEY'."
            await refusal(401, message, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
        elif scope["method"] != "POST":
            await self._app(scope, receive, send)
        elif not self._free:
            await refusal(429, "The queue is full. Try again shortly.", {"Retry-After": "1"})(scope, receive, send)
        else:
            self._free -= 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._free += 1

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(key.strip().encode("latin-1"), self._key or b"")


def refusal(status: int, message: str, headers: Mapping[str, str] | None) -> JSONResponse:
    return JSONResponse(error_body(SpoutError(message), status), status, headers)
