"""The Responses API on `spout serve`."""

import fastapi
from fastapi.responses import Response

from ...core import Engine
from ..apis.responses.api import Responses
from .chat_routes import add_chat_routes
from .exchange import MakeExchange
from .gate import refusal


def add_routes(app: fastapi.FastAPI, engine: Engine, exchange: MakeExchange) -> None:
    add_chat_routes(app, exchange, Responses(engine), "OpenAI's Responses API", {"input": "Hello"})

    @app.api_route(Responses.route + "/{response_id}", methods=["GET", "DELETE"], include_in_schema=False)
    async def stored_response() -> Response:
        return refusal(404, "There is no such response, as Spout stores none.", None)
