"""The HTTP app: its middleware, its health routes, and those of the other modules. It runs on the engine's loop."""

from functools import partial

import fastapi
from fastapi.responses import RedirectResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ...core import Engine
from ...request.defaults import sampling_defaults
from ...request.types import Json
from ..apis.calls import OPENAI_SAMPLING
from ..gate import Gate
from . import api_routes, generate
from .access_log import HEALTH_ROUTES, AccessLog
from .envelope import Readdress
from .errors import refusal
from .exchange import Admission, Exchange, json_response
from .playground import routes as playground
from .replicate import routes as replicate


def _is_browser_at_root(scope: Scope) -> bool:
    return scope["path"] == "/" and "text/html" in Headers(scope=scope).get("accept", "")


def create_app(engine: Engine, on_loopback: bool = False) -> fastapi.FastAPI:
    """`on_loopback` says that the server listens only there."""
    app = fastapi.FastAPI(title="Spout", summary="An open LLM as a stream of text.", redoc_url=None)
    # A route adds a test here for the requests that need no API key.
    app.state.keyless = [lambda scope: scope["path"] in HEALTH_ROUTES, _is_browser_at_root]
    app.state.stopping = app.state.probed = False
    app.add_middleware(Gate, engine.settings, on_loopback, app.state.keyless, refusal)
    app.add_middleware(AccessLog, settings=engine.settings)
    app.add_middleware(Readdress)
    exchange = partial(Exchange, engine, Admission(engine.settings))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: fastapi.Request, error: HTTPException) -> Response:
        return refusal(
            error.status_code, f"{error.detail}. /docs lists the routes.", error.headers, request.scope["path"]
        )

    generate.add_routes(app, engine, exchange)
    api_routes.add_routes(app, engine, exchange)

    def status() -> Json:
        if engine.problem:
            return {"status": "unhealthy", "error": engine.problem}
        return {"status": "stopping" if app.state.stopping else "ok"}

    @app.head("/", include_in_schema=False)
    @app.get("/")
    async def root(request: fastapi.Request) -> Response:
        """The model, its sampling defaults and its status. A browser is sent to the playground."""
        if _is_browser_at_root(request.scope):
            return RedirectResponse("playground", headers={"Vary": "Accept"})
        about = {"model": engine.info.name, "max_model_len": engine.info.context}
        about["max_concurrency"] = engine.settings.max_concurrency
        about["defaults"] = sampling_defaults(engine.defaults)
        about["v1_defaults"] = sampling_defaults(engine.defaults, OPENAI_SAMPLING)
        return json_response(about | status() | {"active_requests": engine.active_requests})

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    @app.get("/ping")
    async def health() -> Response:
        """200, or 503 with the cause. It needs no key."""
        app.state.probed = True
        return json_response(status(), 503 if engine.problem or app.state.stopping else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        """vLLM's metrics, for Prometheus."""
        return Response(generate_latest(engine.metrics or REGISTRY), media_type=CONTENT_TYPE_LATEST)

    replicate.add_routes(app, engine, exchange)
    playground.add_routes(app, engine, exchange)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(generate.SCHEMA_COMPONENTS)
    return app
