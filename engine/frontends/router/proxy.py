"""What callers of `spout router` reach.

vllm-router has one key for all of its routes, so with it any caller could add a replica of its own and read the others'
prompts. This lets through only the routes that serve the model.
"""

import asyncio
import secrets
import socket
from dataclasses import dataclass
from urllib.parse import quote

import aiohttp
import uvicorn
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from ...request.errors import RequestError
from ...settings import Settings
from ..apis.endpoints import ENDPOINTS, MODEL, MODELS
from ..forwarding import open_session, pass_back, read_body, request_headers, until_the_caller_leaves
from ..gate import Gate
from ..http.access_log import HEALTH_ROUTES
from ..http.errors import refusal
from ..listening import IDLE_SECONDS, is_on_loopback

KEY_CHECK = "/key-check"
"""vllm-router can't compare a key with its own. It asks at a URL, and remembers the answer."""

_ROUTES = {path: path for path in (*ENDPOINTS.keys() - {MODEL}, "/", "/generate/", "/readiness")} | {
    # The router has routes of its own at these. Under another spelling, it passes the request on.
    "/generate": "/generate/",
    **{path: path.replace("/r", "/%72", 1) for path in ENDPOINTS if path.startswith("/v1/responses/")},
}
# The router retries only chats and completions. These pauses outlast its search for a dead replica.
_PAUSES = (0.2, 0.4, 0.8, 1.6, 3.2, None)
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
        elif route := quote(path) if path.startswith(MODELS + "/") else _ROUTES.get(path):
            try:
                body = await read_body(scope, receive)
            except ClientDisconnect:
                return
            except RequestError as error:
                own = refusal(413, str(error), None, path)
            else:
                await until_the_caller_leaves(self._forward(route, body, scope, receive, send), receive)
        else:
            message = "The router has no such route. For Replicate's API, the playground and /metrics, call a replica."
            own = refusal(404, message, None, path)
        if own:
            await own(scope, receive, send)

    async def _health(self) -> Response:
        try:
            async with self.session.get(f"{self.router}/readiness", headers=self.keys) as response:
                if response.ok:
                    return JSONResponse({"status": "ok"})
        except aiohttp.ClientError:
            pass
        return JSONResponse({"status": "unhealthy", "error": _NOT_READY}, 503)

    async def _forward(self, route: str, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        url = URL(self.router + route, encoded=True)
        # A page's origin has been checked here, and a replica would take even the router's own for a stranger's.
        headers = [*request_headers(scope, without=[b"origin"]), *self.keys.items()]
        try:
            for pause in _PAUSES:
                sending = self.session.request(scope["method"], url, data=body, headers=headers, allow_redirects=False)
                async with sending as response:
                    if response.status != 502 or pause is None:
                        # The router lets any page read its answers.
                        return await pass_back(response, send, without=(b"access-control-",))
                await asyncio.sleep(pause)
        except aiohttp.ClientError:  # The router listens only once its replicas are up.
            await refusal(503, _NOT_READY, {"Retry-After": "5"}, scope["path"])(scope, receive, send)


async def serve(listener: socket.socket, router: str, private_key: str, settings: Settings) -> None:
    """`private_key` is the one that the router at the URL `router` takes."""
    keys = {"Authorization": f"Bearer {private_key}"}
    if settings.api_key:  # On some routes, the router passes these headers on to the replica.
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
        await uvicorn.Server(config).serve([listener])
