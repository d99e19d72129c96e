"""How `spout router` gets a request to a replica unchanged: inside a chat completion.

That is the one route on which vllm-router both follows the cache and retries. It rewrites the fields that it knows, and
refuses many forms that Spout takes, but it passes on headers and a field that it doesn't know.
"""

import base64
import json
import re
from urllib.parse import quote, unquote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...request.errors import RequestError
from ...request.limits import MAX_BODY_BYTES, check_body_size
from ...request.types import Json
from ..apis.endpoints import CHAT, ENDPOINTS, MODELS, RENDER_ROUTES

HEADER = "x-spout-route"
MAX_BYTES = MAX_BODY_BYTES * 4 // 3 + 1024
_BODY, _RENDER = "spout_body", "spout_render"
_IMAGE = re.compile(rb'"type":\s*"(?:input_)?image|"images":\s*[\["]')


def can_hold(path: str) -> bool:
    return path in (*ENDPOINTS, "/", "/generate", "/generate/") or path.startswith(f"{MODELS}/")


def enclose(method: str, path: str, body: bytes) -> tuple[tuple[str, str], bytes]:
    """A header and a body for `CHAT`. With `stream`, the router passes on any answer as it comes."""
    fields: Json = {"messages": [], "stream": True, _BODY: base64.b64encode(body).decode()}
    if f"{path}/render" in RENDER_ROUTES and not _IMAGE.search(body):
        fields[_RENDER] = f"{path}/render"
    else:  # With this field the router skips /render, for which every replica would fetch and decode the images.
        fields["multi_modal_data"] = {}
    return (HEADER, f"{method} {quote(path)}"), json.dumps(fields).encode()


def contents(body: Json) -> bytes | None:
    """None if this is no envelope."""
    if _BODY not in body:
        return None
    try:
        data = base64.b64decode(body[_BODY])
    except (TypeError, ValueError):
        raise RequestError(_BODY, "should be base64") from None
    check_body_size(data, "body")
    return data


def render_route(body: Json, path: str) -> str:
    """The router's call to render a prompt has none of the headers, so the envelope itself says which API it holds."""
    return body[_RENDER] if path in RENDER_ROUTES and body.get(_RENDER) in RENDER_ROUTES else path


class Readdress:
    """ASGI middleware that takes an envelope to the route that its header names. `Exchange` opens it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == CHAT:
            method, _, path = Headers(scope=scope).get(HEADER, "").partition(" ")
            if can_hold(unquote(path)):
                scope = {**scope, "method": method, "path": unquote(path), "raw_path": path.encode("latin-1")}
        await self._app(scope, receive, send)
