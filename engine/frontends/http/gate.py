"""Access control: checks the API key, or without one the origin of a browser's request."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from ...settings import Settings
from .errors import refusal


class Gate:
    def __init__(self, app: ASGIApp, settings: Settings, keyless: Sequence[Callable[[Scope], bool]]) -> None:
        """A request needs no key if it is for /health, or if one of `keyless` says so."""
        self._app = app
        self._key = settings.api_key.get_secret_value().encode() if settings.api_key else None
        self._origins = settings.cors_origins
        self._keyless = keyless

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = self._check(scope) if scope["type"] == "http" else None
        await (refused or self._app)(scope, receive, send)

    def _check(self, scope: Scope) -> JSONResponse | None:
        path, headers = scope["path"], Headers(scope=scope)
        if self._key:
            if path == "/health" or self._has_key(headers) or any(admits(scope) for admits in self._keyless):
                return None
            message = "Send the API key as 'Authorization: Bearer KEY', or as 'x-api-key: KEY'."
            return refusal(401, message, {"WWW-Authenticate": "Bearer"}, path)
        # A browser posts a form or plain text to any origin with no preflight, so CORS alone would not stop it.
        origin = headers.get("origin", "") if scope["method"] not in ("GET", "HEAD") else ""
        if not origin and path.startswith("/replicate") and headers.get("user-agent", "").startswith("Mozilla/"):
            # These routes show earlier prompts, and a same-origin GET after DNS rebinding has no Origin header.
            origin = headers.get("origin") or f"{scope['scheme']}://{headers.get('host')}"
        if self._is_foreign(origin, headers.get("host")):
            message = "A page may call this server only if SPOUT_CORS_ORIGINS lists its origin, or with SPOUT_API_KEY."
            return refusal(403, message, None, path)
        return None

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = [headers.get("x-api-key", ""), key if scheme.lower() in ("bearer", "token") else ""]
        return any(secrets.compare_digest(key.strip().encode("latin-1"), self._key or b"") for key in keys)

    def _is_foreign(self, origin: str, host: str | None) -> bool:
        """Desktop apps and extensions have schemes of their own, which no web page can claim."""
        if not origin.startswith(("http:", "https:", "null")) or {origin, "*"}.intersection(self._origins):
            return False
        return origin.partition("://")[2] != host or not _is_address(origin)


def _is_address(origin: str) -> bool:
    """Only localhost and IP addresses are trusted, as DNS rebinding can give any other name the server's origin."""
    with suppress(ValueError):
        host = urlsplit(origin).hostname or ""
        return host == "localhost" or bool(ip_address(host))
    return False
