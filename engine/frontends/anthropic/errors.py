"""Errors in the shape that its clients read."""

from ...errors import SpoutError
from ...limits import Json


def error_body(error: SpoutError, status: int = 500) -> Json:
    return {"type": "error", "error": {"type": "api_error", "message": str(error)}}
