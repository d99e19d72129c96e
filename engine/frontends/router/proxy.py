"""What callers of `spout router` reach.

vllm-router has one key for all of its routes, so with it any caller could add a replica of its own and read the others'
prompts. This lets through only the routes that serve the model, each in an envelope.
"""

import secrets
import socket
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import uvicorn
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ...request.errors import RequestError
from ...settings import Settings
from ..apis.endpoints import CHAT
from ..forwarding import open_session, pass_back, read_body, request_headers, response_headers
from ..gate import Gate
from ..http import envelope
from ..http.access_log import HEALTH_ROUTES
from ..http.errors import refusal
from ..listening import IDLE_SECONDS, is_on_loopback, until_the_caller_leaves, with_copies

KEY_CHECK = "/key-check"
"""vllm-router can't compare a key with its own. It asks at a URL, and remembers the answer."""

_READINESS = "/readiness"
# `Gate` has checked the Origin. A replica would compare it with its own host, and refuse it.
# With `accept`, a replica would send a browser on to its playground.
_DROPPED = (b"origin", b"accept", b"content-type", envelope.HEADER.encode())
_NOT_READY = "No replica is ready, or the router is stopping. Try again shortly."


@dataclass
class _Proxy:
    session: aiohttp.ClientSession
    router: str
    keys: dict[str, str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        own: Response | None = None
        if path in HEALTH_ROUTES:
            own = await self._health()
        elif path == _READINESS or envelope.can_hold(path):
            try:
                body = await read_body(scope, receive)
            except ClientDisconnect:
                return
            except RequestError as error:
                own = refusal(413, str(error), None, path)
            else:
                await until_the_caller_leaves(self._forward(body, scope, receive, send), receive)
        else:
            message = "The router has no such route. For Replicate's API, the playground and /metrics, call a replica."
            own = refusal(404, message, None, path)
        if own:
            await own(scope, receive, send)

    async def _health(self) -> Response:
        with suppress(aiohttp.ClientError):
            async with self.session.get(self.router + _READINESS, headers=self.keys) as response:
                if response.ok:
                    return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "unhealthy", "error": _NOT_READY}, 503)

    async def _forward(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope["method"], scope["path"]
        headers = [*request_headers(scope, without=_DROPPED), *self.keys.items()]
        if path != _READINESS:
            address, body = envelope.enclose(method, path, body)
            method, path, headers = "POST", CHAT, [*headers, address, ("Content-Type", "application/json")]
        with suppress(aiohttp.ClientError):  # The router listens only once its replicas are up.
            async with self.session.request(method, self.router + path, data=body, headers=headers) as response:
                if response.content_type != "text/plain":  # The router's own errors are, and show replicas' URLs.
                    await pass_back(response, _replicas_headers(response), send)
                    return
        await refusal(503, _NOT_READY, {"Retry-After": "5"}, scope["path"])(scope, receive, send)


def _replicas_headers(response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
    """The router adds CORS headers for any origin, and types every answer as a stream. One with a length is JSON."""
    headers = {name: value for name, value in response_headers(response) if not name.startswith(b"access-control-")}
    if response.content_length is not None:
        headers[b"content-type"] = b"application/json"
    return list(headers.items())


async def serve(listener: socket.socket, router: str, private_key: str, settings: Settings) -> None:
    """`private_key` is the one that the router at the URL `router` takes."""
    keys = {"Authorization": f"Bearer {private_key}"}
    if settings.api_key:  # The router passes these headers on to the replica.
        keys["x-api-key"] = settings.api_key.get_secret_value()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == KEY_CHECK:
            sent = Headers(scope=scope).get("authorization", "").encode("latin-1")
            is_right = secrets.compare_digest(sent, keys["Authorization"].encode())
            await Response(status_code=200 if is_right else 401)(scope, receive, send)
        else:
            await gate(scope, receive, send)

    level = "info" if settings.verbose else "error"
    config = uvicorn.Config(app, log_level=level, lifespan="off", ws="none", timeout_keep_alive=IDLE_SECONDS)
    async with open_session() as session:
        keyless = [lambda scope: scope["path"] in HEALTH_ROUTES]
        gate = Gate(_Proxy(session, router, keys), settings, is_on_loopback(listener), keyless, refusal)
        await uvicorn.Server(config).serve(with_copies(listener))
