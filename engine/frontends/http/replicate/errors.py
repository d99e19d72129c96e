"""Errors in the shape that its clients read: RFC 9457's problem details."""

from http import HTTPStatus

from ....request.errors import SpoutError
from ....request.types import Json


class Full(SpoutError):
    """The server has no room for this now, but will have later."""


def error_body(error: SpoutError, status: int = 500) -> Json:
    return {"title": HTTPStatus(status).phrase, "detail": str(error), "status": status}
