"""Listing and downloading a prefix, through the process in `worker.py`."""

import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

from ...request.bucket_url import Prefix
from ...request.types import Json
from .endpoint import endpoint
from .failures import BucketError, explain

log = logging.getLogger("spout")

RETRY_PAUSE_SECONDS = 0.5
PROGRESS_SECONDS = 5.0


class Object(NamedTuple):
    size: int
    etag: str | None
    modified: str

    @property
    def version(self) -> tuple[int, str]:
        return self.size, self.etag or self.modified


class Reader:
    def __init__(self, prefix: Prefix, worker: "subprocess.Popen[str]") -> None:
        self.prefix, self._worker = prefix, worker
        self.objects, folders = self._list()
        self.names = [*self.objects, *(f"{folder}/" for folder in folders)]
        if not self.names:
            raise BucketError(f"There is nothing under {prefix}/. Name the prefix that holds the model's files.")

    def download(self, paths: dict[str, Path]) -> None:
        """Write each named object to its path, as it was when it was listed. A failure leaves *.incomplete files."""
        files = [
            {"key": self.prefix.key(name), "path": str(path)} | self.objects[name]._asdict()
            for name, path in paths.items()
        ]
        self._ask({"files": files}, _Progress(sum(self.objects[name].size for name in paths)).add)

    def check_unchanged(self, names: list[str], is_relevant: Callable[[str], bool]) -> None:
        """A bucket has no commits. A listing made halfway through an upload has part of a model, or parts of two."""
        now, _ = self._list()
        has_new = any(map(is_relevant, now.keys() - self.objects.keys()))
        if has_new or any(name not in now or now[name].version != self.objects[name].version for name in names):
            raise explain(self.prefix, "replaced")

    def _list(self) -> tuple[dict[str, Object], list[str]]:
        listing = self._ask({})
        return {name: Object(*values) for name, values in listing["objects"].items()}, listing["folders"]

    def _ask(self, request: Json, on_bytes: Callable[[int], object] = lambda size: None) -> Any:
        assert self._worker.stdin and self._worker.stdout
        with suppress(BrokenPipeError):  # The worker has ended, and its output says why.
            print(json.dumps(request), file=self._worker.stdin, flush=True)
        for reply in map(json.loads, self._worker.stdout):
            if "failure" in reply:
                raise explain(self.prefix, **reply["failure"])
            if "result" in reply:
                return reply["result"]
            on_bytes(reply["bytes"])
        raise BucketError(
            f"The process that reads {self.prefix} ended with status {self._worker.wait()}. "
            "Check that obstore is installed, and that memory hasn't run out."
        )

    def close(self) -> None:
        self._worker.kill()
        self._worker.wait()


@contextmanager
def reading(prefix: Prefix) -> Iterator[Reader]:
    endpoint(prefix.scheme)  # Raises if it is malformed.
    job = {"parent": os.getpid(), "prefix": astuple(prefix), "pause": RETRY_PAUSE_SECONDS}
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.worker", json.dumps(job)],
        env=_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # A library's log or traceback could hold a credential.
        text=True,
    )
    try:
        yield Reader(prefix, worker)
    finally:
        worker.kill()
        worker.communicate()


def _environment() -> dict[str, str]:
    """obstore would take an empty variable for a value, and sign with the newline that ends a pasted secret."""
    ours = ("AWS_", "GOOGLE_")
    variables = {name: value.strip() if name.startswith(ours) else value for name, value in os.environ.items()}
    variables = {name: value for name, value in variables.items() if value or not name.startswith(ours)}
    return variables | {"PYTHONPATH": os.pathsep.join(sys.path)}


class _Progress:
    """Whole lines, since a server's log can't redraw a bar."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._began = self._shown = time.monotonic()

    def add(self, size: int) -> None:
        self._done += size
        now = time.monotonic()
        is_last = self._done == self._total and self._total >= 10**7
        if is_last or now - self._shown >= PROGRESS_SECONDS:
            self._shown, speed = now, self._done / (now - self._began)
            log.info("Downloaded %.2f of %.2f GB, at %.0f MB/s.", self._done / 1e9, self._total / 1e9, speed / 1e6)
