"""The routes of the imitated APIs, made from their table of endpoints."""

import fastapi
from fastapi.responses import Response

from ...core import Engine
from ...request.types import Json
from ..apis.calls import ApiCall
from ..apis.endpoints import ENDPOINTS, MODEL, dispatch
from ..apis.events import Events
from .errors import refusal
from .exchange import INTERVAL, Call, MakeExchange, documented_body, ignored_header


def add_routes(app: fastapi.FastAPI, engine: Engine, exchange: MakeExchange) -> None:
    async def answer(call: Call) -> Json | Events:
        api_call = ApiCall(engine, call.path, call.body, call.size, INTERVAL, call.keep_alive)
        try:
            return await dispatch(api_call)
        finally:
            call.headers.update(ignored_header(api_call.ignored))

    async def respond(request: fastapi.Request) -> Response:
        return exchange(answer, ENDPOINTS[request.scope["route"].path].bad_request)

    async def respond_for_model(model: str) -> Response:  # FastAPI documents the path by this parameter.
        return exchange(answer, ENDPOINTS[MODEL].bad_request)

    for path, endpoint in ENDPOINTS.items():
        doc = endpoint.doc
        app.add_api_route(
            path,
            respond_for_model if path == MODEL else respond,
            methods=["POST" if doc.example else "GET"],
            name=doc.name,
            summary=doc.summary,
            description=doc.description,
            openapi_extra=doc.example and documented_body(doc.example),
        )

    @app.api_route("/v1/responses/{response_id}", methods=["GET", "DELETE"], include_in_schema=False)
    async def stored_response() -> Response:
        return refusal(404, "There is no such response, as Spout stores none.", None, "/v1/responses")
