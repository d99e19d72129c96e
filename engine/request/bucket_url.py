"""The URL of a prefix in a bucket."""

import re
from dataclasses import dataclass

from .errors import SetupError

_ANY_URL = re.compile(r"\s*[a-z][\w+.-]*://", re.IGNORECASE)
_BUCKET_URL = re.compile(r"(s3|gs)://(\w[\w.-]*)(?:/([^?\x00-\x1f\x7f]*))?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Prefix:
    scheme: str
    bucket: str
    path: str
    """Without a slash at either end. It is empty for the top of the bucket."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.path}".rstrip("/")

    def key(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name


def is_url(name: str) -> bool:
    return bool(_ANY_URL.match(name))


def as_prefix(name: str) -> Prefix | None:
    """As for `aws s3`, a key is taken as it is typed, with no percent-decoding."""
    if not (match := _BUCKET_URL.fullmatch(name)):
        return None
    path = (match[3] or "").rstrip("/")
    if path and not {"", ".", ".."}.isdisjoint(path.split("/")):
        return None
    return Prefix(match[1].lower(), match[2], path)


def checked_prefix(name: str, variable: str = "SPOUT_MODEL") -> Prefix | None:
    """None for a folder or a Hub id. Any other URL is refused and not repeated, since it may hold a secret."""
    if not (prefix := as_prefix(name)) and is_url(name):
        raise SetupError(
            f"{variable} is a URL, but not a plain s3://BUCKET/PREFIX or gs://BUCKET/PREFIX. It can't have "
            "credentials, a port, a query, or a part that is empty or only dots. Credentials and endpoints go in "
            "variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    return prefix


def printable(name: str) -> str:
    """A model's name from someone's config file, unless it is a URL that may hold a secret."""
    return "a URL that is not shown" if is_url(name) and not as_prefix(name) else name
