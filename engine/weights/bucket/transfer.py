"""Downloading objects in parallel ranges, with bounded memory."""

import os
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from ...request.types import Json
from .stores import Store

# One connection to S3 carries under 100 MB/s, so it takes this many to fill a fast link. Together they hold 512 MiB.
_RANGES_AT_ONCE, _RANGE_BYTES = 64, 8 * 2**20
# Writes to one file wait for each other. With many files under way, a kill would leave none of them finished.
_FILES_AT_ONCE = 4


class Replaced(Exception):
    """The object is no longer the one that was listed."""


class Transfer:
    """Each file is an object's `key`, `size` and `etag`, and the `path` that it is renamed to once it is whole."""

    def __init__(self, store: Store, on_bytes: Callable[[int], object]) -> None:
        self._store, self._on_bytes = store, on_bytes
        self._slots = threading.Semaphore(_RANGES_AT_ONCE)

    def run(self, files: list[Json]) -> None:
        _run_all([partial(self._file, file) for file in files], _FILES_AT_ONCE)

    def _file(self, file: Json) -> None:
        # The name is unique, so that two hosts can't write into one file on a volume that ignores locks.
        partial_file = Path(file["path"]).with_name(f"{uuid.uuid4().hex}.incomplete")
        descriptor = os.open(partial_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        starts = range(0, file["size"], _RANGE_BYTES)
        _run_all([partial(self._range, file, descriptor, start) for start in starts], _RANGES_AT_ONCE)
        os.fsync(descriptor)  # After a power cut, ranges that never reached the disk would load as zeros.
        os.close(descriptor)  # Not after a failure, as other ranges may still be writing.
        partial_file.replace(file["path"])

    def _range(self, file: Json, descriptor: int, start: int) -> None:
        end = min(start + _RANGE_BYTES, file["size"])
        with self._slots:
            reply = self._store.get(file["key"], options={"range": (start, end), "if_match": _quoted(file["etag"])})
            # Not every store obeys If-Match.
            etags = {_quoted(reply.meta["e_tag"]), _quoted(file["etag"])} - {None}
            if reply.meta["size"] != file["size"] or len(etags) > 1:
                raise Replaced
            with memoryview(reply.bytes()) as data:
                if len(data) != end - start:
                    raise EOFError
                written = 0
                while written < len(data):
                    written += os.pwrite(descriptor, data[written:], start + written)
        self._on_bytes(end - start)


def _quoted(etag: str | None) -> str | None:
    """Some stores list an ETag without the quotes that it has in a header."""
    return etag and '"{}"'.format(etag.removeprefix("W/").strip('"')) or None


def _run_all(calls: list[partial[None]], at_once: int) -> None:
    """Raise the first error at once. The worker's process then ends, and the other calls with it."""
    threads = ThreadPoolExecutor(at_once)
    try:
        for future in as_completed([threads.submit(call) for call in calls]):
            future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
