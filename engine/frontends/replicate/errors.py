"""Errors in the shape that its clients read."""

from ...errors import SpoutError
from ...limits import Json


def error_body(error: SpoutError, status: int = 500) -> Json:
    return {"detail": str(error), "status": status}
