"""Keeps predictions or files in memory, within bounds on their count, bytes and age."""

import asyncio
import json
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Generic, NamedTuple, TypeVar

from ....request.errors import RequestError
from ....request.types import Json

T = TypeVar("T")

MAX_COUNT = 1000
MAX_BYTES = 256 * 2**20
MAX_SECONDS = 3600
# Python keeps a small value in far more bytes than JSON does.
_BYTES_PER_VALUE = 64
_MAX_VALUES = 2**20


def encode(value: Json, field: str) -> str:
    """Python's parser accepts NaN. If it were stored, every listing that has it would be invalid JSON."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        raise RequestError(field, "has NaN or an infinite number, which JSON doesn't allow") from None


def estimate_bytes(text: str) -> int:
    """Roughly the memory that this JSON takes once it is parsed."""
    return len(text) + _BYTES_PER_VALUE * min(text.count(","), _MAX_VALUES)


def timestamp(seconds_from_now: float = 0) -> str:
    moment = datetime.now(UTC) + timedelta(seconds=seconds_from_now)
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def bounds() -> str:
    return f"the latest {MAX_COUNT:,} are kept, up to {MAX_BYTES // 2**20} MiB, for {MAX_SECONDS // 60} minutes"


class _Entry(NamedTuple):
    size: int
    expiry: asyncio.TimerHandle


class Store(Generic[T]):
    """The oldest item goes first. Expiry is on a timer, so that an idle server doesn't keep callers' text."""

    def __init__(self, on_drop: Callable[[T], object] = lambda _: None) -> None:
        self.items: dict[str, T] = {}
        self._entries: dict[str, _Entry] = {}
        self._bytes = 0
        self._on_drop = on_drop

    def add(self, key: str, item: T, size: int) -> None:
        while self.items and (len(self.items) >= MAX_COUNT or self._bytes + size > MAX_BYTES):
            self.drop(next(iter(self.items)))
        self.items[key] = item
        self._entries[key] = _Entry(size, asyncio.get_running_loop().call_later(MAX_SECONDS, self.drop, key))
        self._bytes += size

    def drop(self, key: str) -> None:
        entry = self._entries.pop(key)
        entry.expiry.cancel()
        self._bytes -= entry.size
        self._on_drop(self.items.pop(key))
