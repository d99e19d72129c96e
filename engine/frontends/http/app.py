"""The HTTP routes. The app runs on the engine's loop."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import fastapi
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import RedirectResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from pydantic import Field, create_model
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ...core import Engine
from ...request.defaults import build_request
from ...request.errors import RequestError
from ...request.fields import Request, pop_stream
from ...request.limits import check_size
from ...request.types import Json
from ...runtime.stream import ajoin
from ..apis.openai.api import OpenAI
from ..apis.openai.events import event_stream
from ..apis.openai.fields import ignored_header
from ..apis.openai.shapes import CHAT, COMPLETIONS, MODELS, Events
from . import anthropic_routes as anthropic
from . import responses_routes as responses
from .access_log import AccessLog
from .chat_routes import INTERVAL
from .exchange import Admission, Call, Exchange, json_response
from .gate import Gate, refusal
from .playground import routes as playground
from .replicate import routes as replicate

GENERATE_MAX_NEW_TOKENS = 1024
_OUR_HEADERS = ("X-Request-Id", "X-Spout-Ignored", "Retry-After")
_ANY_CALL: Json = {"allow_methods": ["*"], "allow_headers": ["*"], "allow_private_network": True}

_GenerateBody = create_model(
    "GenerateBody",
    __base__=Request,
    max_new_tokens=(int, Field(GENERATE_MAX_NEW_TOKENS, ge=1, description="The most tokens to write.")),
    history=(list[tuple[str, str]], Field([], description="Earlier turns, as [user, assistant] pairs.")),
    stream=(bool, Field(False, description="Answer in server-sent events.")),
)


def generate_request(body: Json, defaults: Mapping[str, Any] = {}) -> tuple[Request, bool]:
    """The request in a body of /generate/, and whether it is to stream."""
    history, streamed = body.pop("history", None), pop_stream(body)
    if history not in (None, []):
        check_size({"history": history})
        if not isinstance(history, list) or not all(
            isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)
            for pair in history
        ):
            raise RequestError("history", "should be a list of [user, assistant] pairs of strings")
        if body.get("messages") or not body.get("prompt"):
            raise RequestError("history", "needs a prompt, and can't be combined with messages")
        roles = ("user", "assistant")
        body["messages"] = [{"role": roles[side], "content": pair[side]} for pair in history for side in (0, 1)]
    return build_request(body, defaults, {"max_new_tokens": GENERATE_MAX_NEW_TOKENS}), streamed


def _documented(schema: Json, example: Json) -> Json:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema, "example": example}}}}


def _is_browser_at_root(scope: Scope) -> bool:
    return scope["path"] == "/" and "text/html" in Headers(scope=scope).get("accept", "")


def create_app(engine: Engine) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="Spout", summary="An open LLM as a stream of text.", redoc_url=None)
    app.state.keyless = [_is_browser_at_root]  # A route adds a test here for the requests that need no API key.
    app.add_middleware(Gate, settings=engine.settings, keyless=app.state.keyless)
    if origins := engine.settings.cors_origins:  # Outside the gate, as a preflight has no key.
        app.add_middleware(CORSMiddleware, allow_origins=origins, expose_headers=_OUR_HEADERS, **_ANY_CALL)
    app.add_middleware(AccessLog, settings=engine.settings)
    schema = _GenerateBody.model_json_schema(ref_template="#/components/schemas/{model}")
    components = schema.pop("$defs")
    api = OpenAI(engine)
    exchange = partial(Exchange, engine, Admission(engine.settings))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: fastapi.Request, error: HTTPException) -> Response:
        return refusal(
            error.status_code, f"{error.detail}. /docs lists the routes.", error.headers, request.scope["path"]
        )

    async def generate(call: Call) -> Json | Events:
        request, streamed = await engine.run_in_thread(
            partial(generate_request, call.body, engine.settings.defaults), call.size
        )
        stream = engine.stream(request, interval=INTERVAL)
        if not streamed:
            answer = await ajoin(stream)
            return await engine.run_in_thread(partial(answer.to_json, "response"), 0)
        return await event_stream(stream, lambda chunk: chunk.to_json("response"))

    async def complete(route: str, call: Call) -> Json | Events:
        return await api.answer(
            route, call.body, INTERVAL, call.size, lambda names: call.headers.update(ignored_header(names))
        )

    @app.post("/generate", include_in_schema=False)
    @app.post("/generate/", openapi_extra=_documented(schema, {"prompt": "Hello"}))
    async def generate_text() -> Response:
        """Answer with `response` and the summary's fields, or with `stream` in server-sent events."""
        return exchange(generate, 422)

    hello = {"messages": [{"role": "user", "content": "Hello"}]}

    @app.post(CHAT, openapi_extra=_documented({"type": "object"}, hello))
    @app.post(COMPLETIONS, openapi_extra=_documented({"type": "object"}, {"prompt": "Hello"}))
    async def completions(request: fastapi.Request) -> Response:
        """As in OpenAI's API."""
        return exchange(partial(complete, request.scope["route"].path), 400)

    @app.get(MODELS)
    async def models() -> Response:
        """As in OpenAI's API."""
        return exchange(partial(complete, MODELS), 400)

    @app.get(MODELS + "/{model:path}")
    async def model(model: str) -> Response:
        """As in OpenAI's API."""
        return exchange(partial(complete, f"{MODELS}/{model}"), 404)

    @app.post("/tokenize", openapi_extra=_documented({"type": "object"}, hello))
    @app.post("/detokenize", openapi_extra=_documented({"type": "object"}, {"tokens": [1, 2]}))
    async def tokens(request: fastapi.Request) -> Response:
        """As on vLLM's server."""
        return exchange(partial(complete, request.scope["route"].path), 400)

    def status() -> Json:
        return {"status": "unhealthy", "error": engine.problem} if engine.problem else {"status": "ok"}

    @app.head("/", include_in_schema=False)
    @app.get("/")
    async def root(request: fastapi.Request) -> Response:
        """The model and its status. A browser is sent to the playground."""
        if _is_browser_at_root(request.scope):
            return RedirectResponse("playground", headers={"Vary": "Accept"})
        about = {"model": engine.info.name, "max_model_len": engine.info.context}
        return json_response(about | status() | {"active_requests": engine.active_requests})

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """200, or 503 with the cause. It needs no key."""
        return json_response(status(), 503 if engine.problem else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        """vLLM's metrics, for Prometheus."""
        return Response(generate_latest(engine.metrics or REGISTRY), media_type=CONTENT_TYPE_LATEST)

    for front_end in (responses, anthropic, replicate, playground):
        front_end.add_routes(app, engine, exchange)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(components)
    return app
