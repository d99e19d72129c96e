"""Its routes on `spout serve`."""

import fastapi

from ...core import Engine
from ..http.exchange import MakeExchange


def add_routes(app: fastapi.FastAPI, engine: Engine, exchange: MakeExchange) -> None:
    pass
