"""The Messages API on `spout serve`."""

import fastapi

from ...core import Engine
from ..http.exchange import MakeExchange
from ..openai.chat_routes import add_chat_routes
from .api import Messages


def add_routes(app: fastapi.FastAPI, engine: Engine, exchange: MakeExchange) -> None:
    example = {"max_tokens": 256, "messages": [{"role": "user", "content": "Hello"}]}
    add_chat_routes(app, exchange, Messages(engine), "Anthropic's Messages API", example)
