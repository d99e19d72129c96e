"""The Messages API on `spout serve`."""

import fastapi

from ...core import Engine
from ..apis.anthropic.api import Messages
from .chat_routes import add_chat_routes
from .exchange import MakeExchange


def add_routes(app: fastapi.FastAPI, engine: Engine, exchange: MakeExchange) -> None:
    example = {"max_tokens": 256, "messages": [{"role": "user", "content": "Hello"}]}
    add_chat_routes(app, exchange, Messages(engine), "Anthropic's Messages API", example)
