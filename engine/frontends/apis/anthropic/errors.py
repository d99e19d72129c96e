"""Errors in the shape that Anthropic's clients read."""

from ....request.errors import ContextLengthError, SpoutError
from ....request.types import Json

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


def error_body(error: SpoutError, status: int = 500) -> Json:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    message = str(error)
    if isinstance(error, ContextLengthError):  # Clients detect an overflow by these words, and parse both numbers.
        message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}
