"""Reading weights into the page cache while a start is busy with other work."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

# A network volume gives one reader only a part of its speed.
_READERS = 8
_BLOCK = 16 * 2**20

Stretch = tuple[Path, int, int]


@contextmanager
def reading_ahead(files: Sequence[Path], max_bytes: int) -> Iterator[None]:
    """Read in threads until the block ends. Reading past `max_bytes` would evict the first pages from the cache."""
    ended, waiting = threading.Event(), SimpleQueue[Stretch]()
    for stretch in _stretches(files, max_bytes):
        waiting.put(stretch)
    try:
        for _ in range(min(_READERS, waiting.qsize())):
            threading.Thread(target=_read, args=(waiting, ended), name="spout-read-ahead", daemon=True).start()
        yield
    finally:
        ended.set()


def _stretches(files: Sequence[Path], room: int) -> Iterator[Stretch]:
    """Whole shards if there is one for each reader, and otherwise equal parts of them."""
    parts = -(-_READERS // max(1, len(files)))
    for path in files:
        with suppress(OSError):  # A file that can't be read is reported when it is loaded.
            size = min(room, path.stat().st_size)
            room -= size
            step = max(_BLOCK, -(-size // parts))
            yield from ((path, start, min(size, start + step)) for start in range(0, size, step))


def _read(waiting: SimpleQueue[Stretch], ended: threading.Event) -> None:
    with suppress(OSError, Empty), open(os.devnull, "wb") as nowhere:  # Sending to /dev/null copies nothing.
        while not ended.is_set():
            path, start, end = waiting.get_nowait()
            with path.open("rb") as file:
                while start < end and not ended.is_set():
                    if not (sent := os.sendfile(nowhere.fileno(), file.fileno(), start, min(end - start, _BLOCK))):
                        break
                    start += sent
