"""Who may call `spout serve`, `router` and `cog`: the API key, or without one a request's Host and Origin."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..request.hosts import host_name, is_address, is_listed, is_loopback
from ..request.types import Json
from ..settings import Settings

_EXPOSED_HEADERS = ("X-Request-Id", "Request-Id", "X-Spout-Ignored", "Retry-After")
_CORS_OPTIONS: Json = {"allow_methods": ["*"], "allow_headers": ["*"], "allow_private_network": True}


@dataclass
class Gate:
    """ASGI middleware."""

    app: ASGIApp
    settings: Settings
    on_loopback: bool
    """Whether the server listens only there."""
    keyless: Sequence[Callable[[Scope], bool]]
    """A request needs no key if one of these says so."""
    refusal: Callable[[int, str, Mapping[str, str] | None, str], Response]
    """Makes an error from its status, message and headers, and the request's path."""

    def __post_init__(self) -> None:
        origins = self.settings.cors_origins
        self._key = self.settings.api_key.get_secret_value().encode() if self.settings.api_key else None
        # A page at a listed origin may read any answer, so its name is safe to answer to.
        self._names = [host_name(one.rpartition("://")[2]) for one in (*self.settings.public_hosts, *origins)]
        self._entry: ASGIApp = self._admit
        if origins:  # CORS comes first, as a preflight has no key.
            self._entry = CORSMiddleware(self._admit, origins, expose_headers=_EXPOSED_HEADERS, **_CORS_OPTIONS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._entry(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = self._check(scope) if scope["type"] == "http" else None
        await (refused or self.app)(scope, receive, send)

    def _check(self, scope: Scope) -> Response | None:
        path, headers = scope["path"], Headers(scope=scope)
        if self._key:
            if self._has_key(headers) or any(admits(scope) for admits in self.keyless):
                return None
            message = "Send the API key as 'Authorization: Bearer KEY', or as 'x-api-key: KEY'."
            return self.refusal(401, message, {"WWW-Authenticate": "Bearer"}, path)
        # With DNS rebinding, a stranger's page reaches loopback under its own name, and its GETs have no Origin.
        host = headers.get("host", "localhost")  # Only HTTP/1.0 may leave it out, and no browser does.
        name = host_name(host)
        if self.on_loopback and not (is_loopback(name) or is_listed(name, self._names)):
            message = (
                f"This server doesn't answer to {name[:200]}. List it in SPOUT_PUBLIC_HOSTS, or set SPOUT_API_KEY."
            )
            return self.refusal(403, message, None, path)
        # A browser posts a form or plain text to any origin with no preflight, so CORS alone would not stop it.
        if scope["method"] not in ("GET", "HEAD") and self._is_foreign(headers.get("origin", ""), host):
            message = "A page may call this server only if SPOUT_CORS_ORIGINS lists its origin, or with SPOUT_API_KEY."
            return self.refusal(403, message, None, path)
        return None

    def _has_key(self, headers: Headers) -> bool:
        return any(secrets.compare_digest(key.encode("latin-1"), self._key or b"") for key in keys_sent(headers))

    def _is_foreign(self, origin: str, host: str) -> bool:
        """Desktop apps and extensions have schemes of their own, which no web page can claim."""
        if not origin.startswith(("http:", "https:", "null")) or {origin, "*"} & set(self.settings.cors_origins):
            return False
        name = host_name(host)  # DNS rebinding can give any other name than these the server's origin.
        is_ours = is_loopback(name) or is_address(name) or is_listed(name, self._names)
        return origin.partition("://")[2] != host or not is_ours


def keys_sent(headers: Headers) -> list[str]:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    keys = (headers.get("x-api-key", ""), key if scheme.lower() in ("bearer", "token") else "")
    return [key.strip() for key in keys if key.strip()]
