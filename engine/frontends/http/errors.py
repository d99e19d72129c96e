"""Each API's clients read errors in that API's own shape."""

from collections.abc import Callable

from ...request.errors import SpoutError
from ...request.types import Json
from ..apis.anthropic import errors as anthropic
from ..apis.openai import shapes as openai
from .replicate import errors as replicate


def error_shape(path: str) -> Callable[[SpoutError, int], Json]:
    if path.startswith("/v1/messages"):
        return anthropic.error_body
    return replicate.error_body if path.startswith("/replicate") else openai.error_body
