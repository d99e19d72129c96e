"""What the proxies of `spout cog` and `spout router` share: passing a request on, and its answer back."""

import asyncio
from collections.abc import Iterable
from typing import Any

import aiohttp
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from ..request.errors import RequestError
from ..request.limits import check_body_size

_OWN_HEADERS = (b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"expect", b"date")
_OWN_REQUEST_HEADERS = (*_OWN_HEADERS, b"host", b"content-length", b"authorization", b"x-api-key")
_BODY_SECONDS = 60


def open_session(**connector: Any) -> aiohttp.ClientSession:
    """It has no limit on connections or on an answer's time, and keeps no cookies."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, **connector),
        timeout=aiohttp.ClientTimeout(sock_connect=5),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type"),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def read_body(scope: Scope, receive: Receive) -> bytes:
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in Request(scope, receive).stream():
                data += part
                check_body_size(data, "body")
    except TimeoutError:
        raise RequestError("body", f"took more than {_BODY_SECONDS} s to arrive") from None
    return bytes(data)


def request_headers(scope: Scope, without: Iterable[bytes] = ()) -> list[tuple[str, str]]:
    dropped = (*_OWN_REQUEST_HEADERS, *without)
    return [(name.decode(), value.decode("latin-1")) for name, value in scope["headers"] if name not in dropped]


def response_headers(response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
    return [(name.lower(), value) for name, value in response.raw_headers if name.lower() not in _OWN_HEADERS]


async def pass_back(response: aiohttp.ClientResponse, headers: list[tuple[bytes, bytes]], send: Send) -> None:
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    try:
        async for part in response.content.iter_any():
            await send({"type": "http.response.body", "body": part, "more_body": True})
    except aiohttp.ClientError:
        return  # uvicorn then breaks the connection, which shows that the answer was cut.
    await send({"type": "http.response.body"})
