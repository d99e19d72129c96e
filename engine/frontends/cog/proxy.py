"""What callers of `spout cog` reach. It checks each request, and passes Cog's answer back byte for byte."""

import asyncio
import json
import re
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote

import aiohttp
import uvicorn
import uvloop
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send
from yarl import URL

from ...request.errors import RequestError
from ...request.limits import parse_json
from ...settings import Settings
from ..forwarding import open_session, pass_back, read_body, request_headers, response_headers
from ..gate import Gate
from ..lifecycle import EXIT_DELAY_SECONDS, SHUTTING_DOWN
from ..listening import is_on_loopback, until_the_caller_leaves, with_copies
from .private_port import PrivatePort
from .webhook_relay import WebhookRelay

_HEALTH = "/health-check"
_STARTS = re.compile(r"/(?:predictions|trainings)(?:/(?P<id>[^/]*))?")
# Cog 0.23 reads only these and `webhook`. Others, such as the older `output_file_prefix`, could name a host.
_FIELDS = ("id", "input", "context", "webhook_events_filter")
_SMALL_BYTES = 64 * 2**10


def _refusal(status: int, message: str, headers: Mapping[str, str] | None = None, path: str = "") -> JSONResponse:
    """Cog's own shape for a request that it doesn't start."""
    return JSONResponse({"error": message, "status": "failed"}, status, headers)


@dataclass
class _Proxy:
    session: aiohttp.ClientSession
    cog: URL
    webhooks: WebhookRelay
    has_key: bool
    stopping: threading.Event

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.stopping.is_set():
            await _refusal(503, SHUTTING_DOWN)(scope, receive, send)
            return
        status = 413
        try:
            body = await read_body(scope, receive)
            status = 422
            body = await self._checked(scope["path"], body)
        except ClientDisconnect:
            return
        except RequestError as error:
            await _refusal(status, str(error))(scope, receive, send)
            return
        await until_the_caller_leaves(self._forward(body, scope, receive, send), receive)

    async def _checked(self, path: str, body: bytes) -> bytes:
        """The body for Cog. It is written anew, so that Cog's parser can't find in it what ours didn't."""
        if not (starts := _STARTS.fullmatch(path)):
            return b""
        _check_id(starts["id"])
        if len(body) > _SMALL_BYTES:
            return await asyncio.to_thread(self._rewrite, body)
        return body and self._rewrite(body)

    def _rewrite(self, body: bytes) -> bytes:
        given = parse_json(body, "body")
        if not isinstance(given, dict):
            raise RequestError("body", "should be a JSON object")
        _check_id(given.get("id"))
        kept = {name: given[name] for name in _FIELDS if name in given}
        if given.get("webhook"):
            kept["webhook"] = self.webhooks.url_for(given["webhook"])
        try:
            return json.dumps(kept, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError):
            raise RequestError("body", "has NaN, an infinite number, invalid Unicode or too many levels") from None

    async def _forward(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        url = self.cog.with_path(quote(scope["path"]), encoded=True)
        headers = request_headers(scope)
        try:
            async with self.session.request(scope["method"], url, data=body, headers=headers) as response:
                if self.has_key and scope["path"] == _HEALTH and scope["method"] == "GET":
                    health = await response.json()
                    health.get("setup", {}).pop("logs", None)  # They name the model, and this route needs no key.
                    await JSONResponse(health, response.status)(scope, receive, send)
                else:
                    await pass_back(response, response_headers(response), send)
        except aiohttp.ClientError:
            await _refusal(503, SHUTTING_DOWN)(scope, receive, send)


def _check_id(id: object) -> None:
    """Cog makes a folder of this name, wherever a path in it leads."""
    if isinstance(id, str) and (id == ".." or "/" in id or "\0" in id or len(id.encode(errors="replace")) > 255):
        raise RequestError("id", "should be a plain name of up to 255 bytes, and not a path")


@contextmanager
def proxying(
    listener: socket.socket, relay: socket.socket, cog: PrivatePort, settings: Settings, stopping: threading.Event
) -> Iterator[None]:
    """Serve in a thread. `relay` is the socket that takes Cog's webhooks."""
    config = uvicorn.Config("", log_level="info" if settings.verbose else "error", lifespan="off", ws="none")
    server = uvicorn.Server(config)

    async def serve() -> None:
        webhooks = WebhookRelay(relay, settings.allowed_hosts)
        session = open_session(socket_factory=lambda _: cog.open_socket())
        async with session, webhooks.serving():
            proxy = _Proxy(session, URL(f"http://{cog.host}:{cog.port}"), webhooks, bool(settings.api_key), stopping)
            keyless = [lambda scope: scope["path"] == _HEALTH]
            config.app = Gate(proxy, settings, is_on_loopback(listener), keyless, _refusal)
            await server.serve(with_copies(listener))

    thread = threading.Thread(target=lambda: uvloop.run(serve()), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(EXIT_DELAY_SECONDS)
