"""/generate/, Spout's own route: the body is a `Request`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import fastapi
from fastapi.responses import Response
from pydantic import Field, create_model

from ...core import Engine
from ...request.defaults import DEFAULTABLE, build_request, build_request_without
from ...request.errors import RequestError
from ...request.fields import Request, pop_stream
from ...request.limits import check_size
from ...request.types import Json
from ...runtime.stream import ajoin
from ..apis.errors import error_body
from ..apis.events import Event, Events, stream_events
from ..apis.openai.models import served_identity
from ..remote.identity import identity_header
from .exchange import INTERVAL, Call, MakeExchange, documented_body

GENERATE_MAX_NEW_TOKENS = 1024
_GenerateBody = create_model(
    "GenerateBody",
    __base__=Request,
    max_new_tokens=(int, Field(GENERATE_MAX_NEW_TOKENS, ge=1, description="The most tokens to write.")),
    history=(list[tuple[str, str]], Field([], description="Earlier turns, as [user, assistant] pairs.")),
    without_defaults=(list[str], Field([], description="Fields for which the deployment's default is left out.")),
    stream=(bool, Field(False, description="Answer in server-sent events.")),
)
_SCHEMA = _GenerateBody.model_json_schema(ref_template="#/components/schemas/{model}")
SCHEMA_COMPONENTS = _SCHEMA.pop("$defs")


def generate_request(body: Json, defaults: Mapping[str, Any]) -> tuple[Request, bool]:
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
    route = {"max_new_tokens": GENERATE_MAX_NEW_TOKENS}
    if (without := body.pop("without_defaults", None)) in (None, []):
        return build_request(body, defaults, route), streamed
    if not isinstance(without, list) or not all(name in DEFAULTABLE for name in without):
        raise RequestError("without_defaults", "should be a list of request fields that can have a default")
    return build_request_without(without, body, defaults, route), streamed


def add_routes(app: fastapi.FastAPI, engine: Engine, exchange: MakeExchange) -> None:
    identity = served_identity(engine)

    async def answer(call: Call) -> Json | Events:
        read = partial(generate_request, call.body, engine.defaults)
        request, streamed = await engine.run_in_thread(read, call.size)
        call.headers |= identity_header(identity, request.lora or engine.info.default_adapter)
        stream = engine.stream(request, interval=INTERVAL)
        if not streamed:
            whole = await ajoin(stream)
            return await engine.run_in_thread(partial(whole.to_json, "response"), 0)
        return await stream_events(
            [stream],
            call.keep_alive,
            on_chunk=lambda chunk, _: [Event(chunk.to_json("response"))],
            on_error=lambda error: [Event(error_body(error))],
        )

    @app.post("/generate", include_in_schema=False)
    @app.post("/generate/", openapi_extra=documented_body({"prompt": "Hello"}, _SCHEMA))
    async def generate_text() -> Response:
        """Answer with `response` and the summary's fields, or with `stream` in server-sent events."""
        return exchange(answer, 422)
