"""What a failure to read a bucket means.

No library's message is ever shown. S3's refusals quote the key's id and the session token, and a parser's error can
quote a file of credentials. So only a status, an error code or the name of an exception is taken from one.
"""

import os
import re

from ...request.bucket_url import Prefix
from ...request.errors import SetupError
from ...request.types import Json
from .endpoint import endpoint

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>([A-Z][a-z][A-Za-z]{1,50})</Code>")
_OF_CREDENTIALS = re.compile(r"External AWS credential provider|token request|Error performing POST|/computeMetadata/")
_WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException", "PermanentRedirect")
_BAD_TOKEN = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_CONNECTION_FAULTS = {
    "certificate": "its TLS certificate is not trusted",
    "dns error": "its name was not found",
    "connection refused": "the connection was refused",
    "timed out": "it did not answer in time",
    "timedout": "it did not answer in time",
    "invalid list response": "its answer was no listing of a bucket",
}
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
}
_ENDPOINT = {"s3": "AWS_ENDPOINT_URL", "gs": "GOOGLE_BASE_URL"}


class BucketError(SetupError):
    """The bucket could not be read."""


class Unreachable(BucketError):
    """The store gave no answer, so nothing is known about the prefix."""


def classify(error: BaseException, opened: bool = True, anonymous: bool = False) -> Json:
    """The `kind` of a failure in the worker, and a `detail` that is safe to show."""
    text, name = str(error), type(error).__name__
    status, code = (found[1] if (found := pattern.search(text)) else "" for pattern in (_STATUS, _CODE))
    answer = f"{status} {code}".strip()
    if not opened or name == "PanicException" or _OF_CREDENTIALS.search(text):
        kind, detail = "credentials", answer or name
    elif isinstance(error, OSError) and error.errno:
        return {"kind": "disk", "detail": error.errno}
    elif code in _WRONG_REGION or status == "301" or "redirect without LOCATION" in text:
        kind, detail = "region", answer or "301"
    elif status in ("401", "403") or code in _BAD_TOKEN:
        kind, detail = "anonymous" if anonymous else "refused", answer
    elif code == "NoSuchBucket" or status == "404" and "list request" in text:
        kind, detail = "no bucket", answer
    elif name in ("Replaced", "PreconditionError", "FileNotFoundError") or status == "416":
        kind, detail = "replaced", ""
    elif name == "InvalidPathError":
        kind, detail = "bad key", ""
    elif name == "TimeoutError":
        kind, detail = "long listing", ""
    elif status:
        kind, detail = (
            "unreachable" if status >= "500" or status in ("408", "429") else "other",
            f"it answered {answer}",
        )
    elif name == "EOFError" or re.search("HTTP error|Error performing|list response", text):
        faults = (fault for sign, fault in _CONNECTION_FAULTS.items() if sign in text.lower())
        kind, detail = "unreachable", next(faults, "the connection was lost")
    elif "credential" in text.lower() or "service account" in text.lower():
        kind, detail = "credentials", name
    else:
        kind, detail = "other", name
    return {"kind": kind, "detail": detail}


def explain(prefix: Prefix, kind: str, detail: str | int = "") -> Exception:
    if kind == "disk":
        return OSError(int(detail), os.strerror(int(detail)))
    server = endpoint(prefix.scheme) or {"s3": "AWS", "gs": "Google Cloud Storage"}[prefix.scheme]
    credentials, variable = _CREDENTIALS[prefix.scheme], _ENDPOINT[prefix.scheme]
    messages = {
        "credentials": f"The credentials for {prefix} could not be loaded ({detail}). Check {credentials}.",
        "anonymous": f"No credentials were found for {prefix}, and it is not public ({detail}). Set {credentials}.",
        "refused": f"The credentials for {prefix} were refused by {server} ({detail}). Check {credentials}, "
        f"and {variable}. They must allow listing the prefix and reading its objects.",
        "region": f"The bucket of {prefix} is in another region ({detail}). Set AWS_REGION to it.",
        "no bucket": f"There is no bucket named {prefix.bucket} at {server}. Check the spelling, and {variable}.",
        "replaced": f"{prefix} changed while it was being downloaded. Try again once its upload has finished.",
        "bad key": f"{prefix} can't be listed, as a key under it has a part that is empty or only dots, or a control "
        "character. Rename that object.",
        "long listing": f"Listing {prefix} took too long. Give the model a prefix without so many other objects.",
    }
    if kind in messages:
        return BucketError(messages[kind])
    message = f"Could not read {prefix} from {server}: {detail}. Check the network and {variable}, then try again."
    return Unreachable(message) if kind == "unreachable" else BucketError(message)
