"""One HTTP exchange: read the body, take a slot in the queue, and send the answer until the caller leaves."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import fastapi
from fastapi.responses import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ...core import Engine
from ...request.errors import EngineError, RequestError, SpoutError
from ...request.limits import check_body_size, parse_json
from ...request.types import Json
from ...settings import Settings
from ..apis.errors import UnknownModel
from ..apis.events import Events
from ..apis.fields import printable_names
from ..listening import until_the_caller_leaves
from ..sse import server_sent_text
from . import envelope
from .errors import Full, error_shape, refusal

# The least time between a stream's chunks, in seconds. Tokens that come faster share a chunk.
INTERVAL = 0.02
# A stream sends something after this long without a chunk. Proxies and clients give up on a silent connection.
KEEP_ALIVE_SECONDS = 15.0
# A caller that sends or reads nothing for this long is dropped.
IDLE_SECONDS = 60
# The memory for all the bodies that are still arriving. Small ones are let in even when it is full.
MAX_UPLOAD_BYTES = 2**30
_SMALL_BYTES = 64 * 2**10


class Admission:
    """The free queue slots and upload memory. A slot is taken after the upload, or slow senders could hold them all."""

    def __init__(self, settings: Settings) -> None:
        self.free_slots = settings.max_concurrency + settings.max_queue
        self.upload_bytes = MAX_UPLOAD_BYTES


@dataclass
class Call:
    """A request's JSON, its size in bytes and its path. A route can set the response's status, and add headers."""

    body: Json
    size: int
    path: str
    headers: dict[str, str] = field(default_factory=dict)
    status: int = 200
    keep_alive: float | None = None


# Replicate's streams have ids, comments and plain text, which an `Event` can't hold, so they come as finished text.
Produce = Callable[[Call], Awaitable[Json | Events | AsyncGenerator[str, None]]]


class MakeExchange(Protocol):
    """Gives a route its response. `bad_request` is the status for a `RequestError`."""

    def __call__(self, produce: Produce, bad_request: int) -> Response: ...


class Exchange(Response):
    def __init__(self, engine: Engine, admission: Admission, produce: Produce, bad_request: int) -> None:
        super().__init__()
        self._engine = engine
        self._admission = admission
        self._produce = produce
        self._bad_request = bad_request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        slots = int(scope["method"] == "POST")
        try:
            data = await self._read(fastapi.Request(scope, receive))
            if self._admission.free_slots < slots:
                raise Full
        except ClientDisconnect:
            return
        except RequestError as error:
            await json_response(error_shape(scope["path"])(error, 413), 413)(scope, receive, send)
            return
        except Full:
            full = refusal(429, "The queue is full. Try again shortly.", {"Retry-After": "1"}, scope["path"])
            await full(scope, receive, send)
            return
        self._admission.free_slots -= slots
        try:
            await until_the_caller_leaves(self._reply(data, scope, receive, send), receive)
        except TimeoutError:
            return
        finally:
            self._admission.free_slots += slots

    async def _read(self, request: fastapi.Request) -> bytes:
        data, is_envelope = bytearray(), envelope.HEADER in request.headers
        try:
            async with asyncio.timeout(IDLE_SECONDS):
                async for part in request.stream():
                    data += part
                    self._admission.upload_bytes -= len(part)
                    if not is_envelope or len(data) > envelope.MAX_BYTES:
                        check_body_size(data, "body")
                    if self._admission.upload_bytes < 0 and len(data) > _SMALL_BYTES:
                        raise Full
        except TimeoutError:
            raise RequestError("body", f"took more than {IDLE_SECONDS} s to arrive") from None
        finally:
            self._admission.upload_bytes += len(data)
        return bytes(data)

    async def _reply(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call({}, len(data), scope["path"], keep_alive=KEEP_ALIVE_SECONDS)
        try:
            if scope["method"] == "POST":
                call.body = await self._parse(data)
                if (enclosed := envelope.contents(call.body)) is not None:
                    call.path = envelope.render_route(call.body, call.path)
                    call.body, call.size = await self._parse(enclosed), len(enclosed)
                else:  # `_read` allowed more for the header, which any caller can send.
                    check_body_size(data, "body")
            result, status = await self._produce(call), call.status
        except SpoutError as error:
            statuses = {UnknownModel: 404, RequestError: self._bad_request, EngineError: 503}
            status = next((statuses[kind] for kind in statuses if isinstance(error, kind)), 500)
            result = error_shape(scope["path"])(error, status)
        if isinstance(result, dict):
            await json_response(result, status, call.headers)(scope, receive, send)
            return
        headers = call.headers | {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        async with aclosing(result):
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            async for item in result:
                text = item if isinstance(item, str) else await server_sent_text(item)
                async with asyncio.timeout(IDLE_SECONDS):
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await send({"type": "http.response.body"})

    async def _parse(self, data: bytes) -> Json:
        parse = partial(parse_json, data, "body")
        body = parse() if len(data) <= _SMALL_BYTES else await self._engine.run_in_thread(parse, len(data))
        if not isinstance(body, dict):
            raise RequestError("body", "should be a JSON object")
        return body


def ignored_header(names: list[str]) -> dict[str, str]:
    return {"X-Spout-Ignored": ", ".join(printable_names(names))[:2048]} if names else {}


def documented_body(example: Json, schema: Json | None = None) -> Json:
    """A route's `openapi_extra`. FastAPI can't derive it, because `Exchange` reads the body."""
    content = {"application/json": {"schema": schema or {"type": "object"}, "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def json_response(content: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, media_type="application/json")
