"""The HTTP routes. The app runs on the engine's loop."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import aclosing

import fastapi
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field, create_model
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..core import Engine
from ..request import (
    EngineError,
    Json,
    Request,
    RequestError,
    SpoutError,
    check_body_size,
    check_size,
    parse_json,
    pop_stream,
    with_defaults,
)
from ..stream import ajoin
from .http_gate import Gate, refusal
from .openai.shapes import CHAT, COMPLETIONS, MODELS, Events, error_body, event_stream

GENERATE_MAX_NEW_TOKENS = 1024
INTERVAL = 0.02
# A caller that sends or reads nothing for this long gives its place in the queue back.
IDLE_SECONDS = 60

OpenAIRoute = Callable[[str, Json, float], Awaitable[Json | Events]]

_GenerateBody = create_model(
    "GenerateBody",
    __base__=Request,
    max_new_tokens=(int, Field(GENERATE_MAX_NEW_TOKENS, ge=1, description="The most tokens to write.")),
    history=(list[tuple[str, str]], Field([], description="Earlier turns, as [user, assistant] pairs.")),
    stream=(bool, Field(False, description="Answer in server-sent events.")),
)


class _Answer(Response):
    """Reads a body and sends the answer to it, and drops the work the moment that the caller leaves."""

    def __init__(self, produce: Callable[[Json], Awaitable[Json | Events]], bad_request: int) -> None:
        super().__init__()
        self._produce = produce
        self._bad_request = bad_request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            data = await _read(fastapi.Request(scope, receive))
        except ClientDisconnect:
            return
        except RequestError as error:
            await _json(error_body(error), 413)(scope, receive, send)
            return
        tasks = [asyncio.create_task(self._reply(data, scope, receive, send)), asyncio.ensure_future(receive())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except TimeoutError:
            return
        finally:
            for task in tasks:
                task.cancel()

    async def _reply(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = parse_json(data, "body") if scope["method"] == "POST" else {}
            if not isinstance(body, dict):
                raise RequestError("body", "should be a JSON object")
            result, status = await self._produce(body), 200
        except SpoutError as error:
            result = error_body(error)
            status = {RequestError: self._bad_request, EngineError: 503}.get(type(error), 500)
        if isinstance(result, dict):
            await _json(result, status)(scope, receive, send)
            return
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        async with aclosing(result) as events:
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            async for text in events:
                async with asyncio.timeout(IDLE_SECONDS):
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
        await send({"type": "http.response.body"})


def _json(content: Json, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


async def _read(request: fastapi.Request) -> bytes:
    data = bytearray()
    try:
        async with asyncio.timeout(IDLE_SECONDS):
            async for part in request.stream():
                data += part
                check_body_size(data, "body")
    except TimeoutError:
        raise RequestError("body", f"took more than {IDLE_SECONDS} s to arrive") from None
    return bytes(data)


def generate_request(body: Json) -> tuple[Request, bool]:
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
    return with_defaults(body, {"max_new_tokens": GENERATE_MAX_NEW_TOKENS}), streamed


def _documented(schema: Json, example: Json) -> Json:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema, "example": example}}}}


def create_app(engine: Engine, openai: OpenAIRoute) -> fastapi.FastAPI:
    app = fastapi.FastAPI(title="Spout", summary="An open LLM as a stream of text.", redoc_url=None)
    app.add_middleware(Gate, settings=engine.settings)
    schema = _GenerateBody.model_json_schema(ref_template="#/components/schemas/{model}")
    components = schema.pop("$defs")

    @app.exception_handler(HTTPException)
    async def no_such_route(_: fastapi.Request, error: HTTPException) -> Response:
        return refusal(error.status_code, f"{error.detail}. /docs lists the routes.", error.headers)

    async def generate(body: Json) -> Json | Events:
        request, streamed = generate_request(body)
        stream = engine.stream(request, interval=INTERVAL)
        if not streamed:
            return (await ajoin(stream)).to_json("response")
        return await event_stream(stream, lambda chunk: chunk.to_json("response"))

    @app.post("/generate", include_in_schema=False)
    @app.post("/generate/", openapi_extra=_documented(schema, {"prompt": "Hello"}))
    async def generate_text() -> Response:
        """Answer with `response` and the summary's fields, or with `stream` in server-sent events."""
        return _Answer(generate, 422)

    hello = {"messages": [{"role": "user", "content": "Hello"}]}

    @app.post(CHAT, openapi_extra=_documented({"type": "object"}, hello))
    @app.post(COMPLETIONS, openapi_extra=_documented({"type": "object"}, {"prompt": "Hello"}))
    async def complete(request: fastapi.Request) -> Response:
        """As in OpenAI's API."""
        return _Answer(lambda body: openai(request.scope["route"].path, body, INTERVAL), 400)

    @app.get(MODELS)
    async def models() -> Response:
        """As in OpenAI's API."""
        return _Answer(lambda _: openai(MODELS, {}, 0), 400)

    def status() -> Json:
        return {"status": "unhealthy", "error": engine.problem} if engine.problem else {"status": "ok"}

    @app.get("/")
    async def root() -> Json:
        """The model and its status."""
        about = {"model": engine.model.name, "max_model_len": engine.model.backend.context}
        return about | status() | {"active_requests": engine.active_requests}

    @app.get("/health")
    async def health() -> Response:
        """200, or 503 with the cause. It needs no key."""
        return _json(status(), 503 if engine.problem else 200)

    @app.get("/metrics")
    async def metrics() -> Response:
        """vLLM's metrics, for Prometheus."""
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(components)
    return app
