"""Calls to the Hugging Face Hub: their time limit, their retries, and what a failure means."""

import errno
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ..request.errors import SetupError

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

T = TypeVar("T")

# With the pauses, a listing that gets no answer fails after 48 s.
LISTING_TIMEOUT_SECONDS = 15.0
RETRY_PAUSE_SECONDS = (1.0, 2.0)
# The Hub hides whether a private repository exists, so these all mean the same.
NOT_OFFERED = (401, 403, 404)
_TEMPORARY = (408, 429, 500, 502, 503, 504)


def configure_hub() -> None:
    """huggingface_hub reads these when it is imported."""
    os.environ.setdefault("HF_XET_HIGH_PERFORMANCE", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def list_repository(
    name: str, revision: str | None = None, *, sizes: bool = False, pause: Callable[[float], object] = time.sleep
) -> "ModelInfo":
    """A repository's files and their commit. By itself, `model_info` waits for ever and never retries."""
    from huggingface_hub import HfApi

    return with_retries(
        lambda: HfApi().model_info(name, revision=revision, files_metadata=sizes, timeout=LISTING_TIMEOUT_SECONDS),
        pause,
    )


def with_retries(call: Callable[[], T], pause: Callable[[float], object] = time.sleep) -> T:
    """Retry a call after a transient failure. `pause` can raise to stop the retries."""
    for seconds in RETRY_PAUSE_SECONDS:
        try:
            return call()
        except Exception as error:
            if not _is_temporary(error):
                raise
        pause(seconds)
    return call()


def _is_temporary(error: Exception) -> bool:
    from huggingface_hub.utils import httpx

    return (
        isinstance(error, httpx.TimeoutException | httpx.NetworkError | httpx.RemoteProtocolError)
        or status_of(error) in _TEMPORARY
        # Where a volume ignores locks, another host can take this download for a dead one and delete its file.
        or (isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.ESTALE))
    )


def status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def cause_of(error: BaseException) -> str:
    """Why a call failed. The error's own message is never shown, as it can hold a signed URL or the token."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if status := status_of(error):
        return f"the Hub answered {status}"
    if isinstance(error, httpx.TimeoutException):
        return "the Hub did not answer in time"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"the Hub could not be reached ({type(error).__name__})"


def check_offered(name: str, error: Exception) -> None:
    """Raise `SetupError` if this error means that the Hub has no such model."""
    from huggingface_hub import errors

    if isinstance(error, errors.HFValidationError) or status_of(error) in NOT_OFFERED:
        raise SetupError(
            f"{name} is neither a folder nor a model that the Hub offers. Check the spelling; "
            "if it is private, set HF_TOKEN."
        ) from None
