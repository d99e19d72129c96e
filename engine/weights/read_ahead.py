"""Reading weights into the page cache while a start is busy with other work."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_BLOCK = 16 * 2**20


@contextmanager
def reading_ahead(files: Sequence[Path], max_bytes: int) -> Iterator[None]:
    """Read in a thread until the block ends. Reading past `max_bytes` would evict the first pages from the cache."""
    ended = threading.Event()
    reader = threading.Thread(target=_read, args=(files, max_bytes, ended), name="spout-read-ahead", daemon=True)
    reader.start()
    try:
        yield
    finally:
        ended.set()
        reader.join(1)


def _read(files: Sequence[Path], room: int, ended: threading.Event) -> None:
    # Sending to /dev/null copies nothing. A file that can't be read is reported when it is loaded.
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        for path in files:
            with path.open("rb") as file:
                while room > 0 and not ended.is_set():
                    if not (sent := os.sendfile(nowhere.fileno(), file.fileno(), None, min(room, _BLOCK))):
                        break
                    room -= sent
