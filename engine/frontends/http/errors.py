"""HTTP errors, each in the shape that the clients of the path's API read."""

from collections.abc import Mapping
from http import HTTPStatus

from starlette.responses import JSONResponse

from ...request.errors import SpoutError
from ...request.types import Json
from ..apis.endpoints import ENDPOINTS, ErrorShape
from ..apis.errors import error_body


class Full(SpoutError):
    """The server has no room for this request now, but will have later."""


def problem_details(error: SpoutError, status: int) -> Json:
    """RFC 9457's shape, which Replicate's clients read."""
    return {"title": HTTPStatus(status).phrase, "detail": str(error), "status": status}


def error_shape(path: str) -> ErrorShape:
    """An unknown path below an endpoint's path gets that endpoint's shape."""
    if path.startswith("/replicate"):
        return problem_details
    return next((endpoint.error_body for prefix, endpoint in ENDPOINTS.items() if path.startswith(prefix)), error_body)


def refusal(status: int, message: str, headers: Mapping[str, str] | None, path: str) -> JSONResponse:
    return JSONResponse(error_shape(path)(SpoutError(message), status), status, headers)
