"""Gives each HTTP request an id, and a line in the log."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...settings import Settings
from ..apis.endpoints import RENDER_ROUTES
from ..request_log import RequestLog

HEALTH_ROUTES = ("/health", "/ping")
# These are logged only when they fail, or probes, scrapers, routers and the playground's files would flood the log.
_QUIET = (*HEALTH_ROUTES, *RENDER_ROUTES, "/metrics", "/playground/")
_CALLER_LEFT = 499  # As in nginx.


class AccessLog:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._style = settings.log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        entry = RequestLog(self._style, scope["path"], Headers(scope=scope).get("x-request-id"))
        status = _CALLER_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                for name in ("X-Request-Id", "Request-Id"):  # OpenAI's clients read the first, Anthropic's the second.
                    MutableHeaders(scope=message).append(name, entry.id)
            await send(message)

        try:
            with entry.collecting():
                await self._app(scope, receive, send_with_id)
        except Exception:
            status = 500
            raise
        finally:
            if status >= 400 or not scope["path"].startswith(_QUIET):
                entry.write(status)
