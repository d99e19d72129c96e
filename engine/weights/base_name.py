"""Which model a fine-tune's files name as its base."""

import logging
import os
import re
from pathlib import Path

from ..request.bucket_url import is_url
from ..request.types import Json
from .adapters import CONFIG
from .formats import read_json

log = logging.getLogger("spout")

_UNSLOTH_4BIT = re.compile(r"(unsloth/.+?)(-unsloth)?-bnb-4bit", re.IGNORECASE)
_SNAPSHOT = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})/?")


def usable_base(name: str, revision: str | None = None) -> tuple[str, str | None]:
    """The name and revision to fetch, for those that a trainer wrote."""
    if is_url(name) or os.path.exists(name):
        return name, None
    if snapshot := _SNAPSHOT.fullmatch(name):  # A path in the training machine's cache.
        name, revision = f"{snapshot[1]}/{snapshot[2]}", snapshot[3]
    if quantised := _UNSLOTH_4BIT.fullmatch(name):
        log.warning("Using %s, the 16-bit model that %s was made from.", quantised[1], name)
        return quantised[1], None
    if revision == "unsloth":  # Older versions of Unsloth sign an adapter like this. There is no such branch.
        log.warning("Using the main revision of %s, as there is none named unsloth.", name)
        return name, None
    return name, revision


def is_4bit_copy(name: str | None) -> bool:
    return "-bnb-4bit" in (name or "").lower()


def named_base(folder: Path, config: Json) -> str | None:
    """The model that a whole fine-tune began as. transformers 4 writes `_name_or_path`, and Unsloth `model_name`."""
    names = (
        read_json(folder / CONFIG).get("base_model_name_or_path"),
        *map(config.get, ("_name_or_path", "model_name")),
    )
    return next((name for name in names if name and isinstance(name, str)), None)
