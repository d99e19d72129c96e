"""Puts a `ChatAPI` on `spout serve`."""

from functools import partial

import fastapi
from fastapi.responses import Response

from ...request.types import Json
from ..apis.openai.chat_api import ChatAPI
from ..apis.openai.fields import ignored_header
from ..apis.openai.shapes import Events
from .exchange import Call, MakeExchange

INTERVAL = 0.02


def add_chat_routes(app: fastapi.FastAPI, exchange: MakeExchange, api: ChatAPI, title: str, example: Json) -> None:
    """`title` and `example` are for /docs."""

    async def answer(route: str, call: Call) -> Json | Events:
        return await api.answer(
            route, call.body, INTERVAL, call.size, lambda names: call.headers.update(ignored_header(names))
        )

    async def respond(request: fastapi.Request) -> Response:
        return exchange(partial(answer, request.scope["route"].path), 400)

    content = {"application/json": {"schema": {"type": "object"}, "example": example}}
    body = {"requestBody": {"required": True, "content": content}}
    for route, summary in ((api.route, "Answer"), (api.count_route, "Count the prompt's tokens")):
        app.post(route, summary=summary, description=f"As in {title}.", openapi_extra=body)(respond)
