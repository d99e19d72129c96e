"""Reads a pipe's rows in a thread, so that a silent writer holds up no line that has already arrived."""

import io
import os
import select
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from queue import Empty, Queue
from typing import Any, TextIO

from ..data.rows import Row

PAUSE_SECONDS = 0.02
_ROWS_AHEAD = 16


class _Abandoned(Exception):
    """The batch has ended before its input did."""


class _Source(io.RawIOBase):
    """A descriptor whose read can be ended. A file can't be closed while a thread is blocked in reading it."""

    def __init__(self, descriptor: int) -> None:
        self.abandoned = threading.Event()
        self._descriptor = descriptor

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.abandoned.is_set():
            if select.select([self._descriptor], [], [], 0.1)[0]:
                return os.readv(self._descriptor, [buffer])
        raise _Abandoned


class Pipe:
    """Takes over a file of which nothing has been read."""

    def __init__(self, file: TextIO) -> None:
        self._source = _Source(file.fileno())
        self.file = io.TextIOWrapper(io.BufferedReader(self._source), file.encoding, file.errors)

    def arriving(self, rows: Iterator[Row]) -> Generator[Row | None, None, None]:
        """`rows`, which read `self.file`, and None each time that the waits for them add up to a pause."""
        arrived: Queue[Row | Exception] = Queue(_ROWS_AHEAD)
        thread = threading.Thread(target=self._read, args=(rows, arrived), name="spout-pipe", daemon=True)
        thread.start()
        patience = PAUSE_SECONDS
        try:
            while True:
                began = time.monotonic()
                try:
                    item = arrived.get(timeout=patience)
                except Empty:
                    patience = PAUSE_SECONDS
                    yield None
                    continue
                patience = max(0, patience - (time.monotonic() - began))
                if isinstance(item, StopIteration):
                    return
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            self._source.abandoned.set()
            with suppress(Empty):
                arrived.get_nowait()  # The thread may be waiting for a place in the queue.
            thread.join(1)

    def _read(self, rows: Iterator[Row], arrived: Queue[Row | Exception]) -> None:
        try:
            while not self._source.abandoned.is_set():
                arrived.put(next(rows))
        except Exception as end:
            arrived.put(end)
