"""Downloading an adapter that a caller named. All of it blocks, so call it in a thread.

The Hub library's own downloads can't be stopped or bounded, so the files are streamed through its HTTP client.
"""

import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock

from ..request.limits import MAX_LORA_BYTES, MAX_LORA_SECONDS
from .adapter_base import AdapterBase
from .adapters import CONFIG, WEIGHTS, Adapter, AdapterError, check_files, read_adapter, read_config
from .baking import is_baked
from .cache import cache_roots, spare_cache
from .hub import NOT_OFFERED, cause_of, list_repository, status_of, with_retries

# Callers can't name a revision, because anyone can create one by opening a pull request on an allowed repository.
_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_SMALL_FILE = re.compile(
    r"(adapter_config|tokenizer|tokenizer_config|added_tokens|chat_template)\.json"
    r"|(chat_template|additional_chat_templates/\w+)\.jinja"
)
# These are parsed in memory. The largest tokenizers take about half of this.
_MAX_SMALL_BYTES = 64 * 2**20
_IDLE_SECONDS = 30


@dataclass(frozen=True)
class Listing:
    """The files to download at one commit, and their sizes."""

    name: str
    commit: str | None
    files: dict[str, int]

    @property
    def size(self) -> int:
        return sum(self.files.values())


class Scratch:
    """This process's folder in the cache. It holds a lock, so that unlocked ones can be deleted as leftovers."""

    def __init__(self, cache: Path) -> None:
        # Callers' adapters must not end up in an image.
        self._root = (spare_cache() if is_baked(cache) else cache_roots(cache)[-1]) / "spout/adapters"
        self._held: tuple[Path, FileLock] | None = None
        self._mutex = threading.Lock()

    def new_folder(self) -> Path:
        with self._mutex:
            self._held = self._held or self._open()
            return Path(tempfile.mkdtemp(dir=self._held[0]))

    def remove(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        if self._held:
            (folder, lock), self._held = self._held, None
            lock.release()
            self.remove(folder)

    def _open(self) -> tuple[Path, FileLock]:
        self._root.mkdir(parents=True, exist_ok=True)
        with FileLock(self._root / "lock"):  # Another process could delete a new folder that has no lock yet.
            for old in self._root.glob("process-*"):
                with suppress(OSError), FileLock(old / "lock", blocking=False):
                    self.remove(old)
            folder = Path(tempfile.mkdtemp(prefix="process-", dir=self._root))
            lock = FileLock(folder / "lock", thread_local=False)
            lock.acquire()
        return folder, lock


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and ".." not in name


def list_adapter(name: str, abandoned: threading.Event) -> Listing:
    _check_wanted(name, abandoned)
    with _explained(name):
        info = list_repository(name, sizes=True, pause=partial(_pause, name, abandoned))
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    check_files(sizes, name)
    small = {file: size for file, size in sizes.items() if _SMALL_FILE.fullmatch(file)}
    if sum(small.values()) > _MAX_SMALL_BYTES:
        raise AdapterError(name, f"has config and tokenizer files past the limit of {_MAX_SMALL_BYTES >> 20} MiB")
    # The config comes first, as it is often enough to refuse the rest.
    listing = Listing(name, info.sha, {CONFIG: sizes[CONFIG]} | small | {WEIGHTS: sizes[WEIGHTS]})
    if listing.size > MAX_LORA_BYTES:
        raise AdapterError(name, f"takes {listing.size >> 20:,} MiB; the limit is {MAX_LORA_BYTES >> 20:,} MiB")
    return listing


def download_adapter(
    listing: Listing, scratch: Scratch, base: AdapterBase, max_rank: int, abandoned: threading.Event
) -> Adapter:
    """Download and check it. Nothing is left behind if that fails."""
    name, deadline = listing.name, time.monotonic() + MAX_LORA_SECONDS
    with _explained(name):
        folder = scratch.new_folder()
    try:
        for file in listing.files:
            with _explained(name):
                get = partial(_download_file, listing, file, folder / file, deadline, abandoned)
                with_retries(get, partial(_pause, name, abandoned))
            if file == CONFIG:
                read_config(name, folder, max_rank)
        adapter = read_adapter(name, folder, max_rank)
        base.check(adapter)
        if other := base.other_base(adapter):
            raise AdapterError(name, f"was trained on {other}, and this deployment serves {base.name}")
    except BaseException:
        scratch.remove(folder)
        raise
    return adapter


def _download_file(listing: Listing, file: str, path: Path, deadline: float, abandoned: threading.Event) -> None:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    _check_wanted(listing.name, abandoned)
    url = hf_hub_url(listing.name, file, revision=listing.commit)
    path.parent.mkdir(exist_ok=True)
    with (
        get_session().stream(
            "GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=_IDLE_SECONDS
        ) as reply,
        path.open("wb") as output,
    ):
        reply.raise_for_status()
        for part in reply.iter_bytes():
            _check_wanted(listing.name, abandoned)
            if time.monotonic() > deadline:
                raise AdapterError(listing.name, f"took more than {MAX_LORA_SECONDS} s to download")
            if output.tell() + len(part) > listing.files[file]:
                raise AdapterError(listing.name, f"has a larger {file} than the Hub listed")
            output.write(part)


def _check_wanted(name: str, abandoned: threading.Event) -> None:
    if abandoned.is_set():
        raise AdapterError(name, "is no longer wanted")


def _pause(name: str, abandoned: threading.Event, seconds: float) -> None:
    abandoned.wait(seconds)
    _check_wanted(name, abandoned)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except AdapterError:
        raise
    except Exception as error:
        if status_of(error) in NOT_OFFERED:
            raise AdapterError(name, "is not on the Hub, or is private or gated") from None
        raise AdapterError(name, f"could not be downloaded: {cause_of(error)}. Try again later") from None
