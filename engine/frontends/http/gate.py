"""The API key, which an HTTP request needs before its route."""

import secrets
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import SpoutError
from ...settings import Settings
from ..openai.shapes import error_body


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._key = settings.api_key.get_secret_value().encode() if settings.api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and self._key and scope["path"] != "/health" and not self._has_key(scope):
            message = "Send the API key as 'Authorization: Bearer KEY'."
            await refusal(401, message, {"WWW-Authenticate": "Bearer"})(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(key.strip().encode("latin-1"), self._key or b"")


def refusal(status: int, message: str, headers: Mapping[str, str] | None) -> JSONResponse:
    return JSONResponse(error_body(SpoutError(message), status), status, headers)
