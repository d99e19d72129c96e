"""A prefix's copy in the cache. It has the layout of a Hub repository: blobs, snapshots of links to them, and a ref."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ...request.bucket_url import Prefix
from ...request.errors import SetupError
from ..baking import is_baked
from .endpoint import endpoint, variable
from .reader import Reader

log = logging.getLogger("spout")

_FOLDER = "spout/buckets"
_CREDENTIALS = {"s3": ("AWS_ACCESS_KEY_ID", "AWS_PROFILE"), "gs": ("GOOGLE_APPLICATION_CREDENTIALS",)}


def repository(root: Path, prefix: Prefix) -> Path:
    """The same URL at another endpoint is another model, and gets a folder beside this one."""
    readable = re.sub(r"[^\w.-]+", "--", str(prefix), flags=re.ASCII)[:100]
    return root / _FOLDER / f"{readable}--{_digest(str(prefix))[:16]}" / _digest(endpoint(prefix.scheme))[:16]


def cached_snapshot(root: Path, prefix: Prefix) -> Path | None:
    """The snapshot of the last whole download.

    An image with baked weights often runs with no variables at all, not even the endpoint that they came from.
    """
    refs = [repository(root, prefix) / "refs/main"]
    names_a_store = endpoint(prefix.scheme) or variable(*_CREDENTIALS[prefix.scheme])
    if not refs[0].exists() and not names_a_store and (is_baked(root) or not os.access(root, os.W_OK)):
        refs = [other / "refs/main" for other in other_endpoints(root, prefix)]
    return refs[0].parents[1] / "snapshots" / refs[0].read_text() if len(refs) == 1 and refs[0].exists() else None


def other_endpoints(root: Path, prefix: Prefix) -> list[Path]:
    """The repositories that have a whole download of this URL from elsewhere."""
    own = repository(root, prefix)
    return [ref.parents[1] for ref in own.parent.glob("*/refs/main") if ref.parents[1] != own]


def download_snapshot(reader: Reader, root: Path, is_relevant: Callable[[str], bool], names: list[str]) -> Path:
    """Add these files to the snapshot, which is named after the versions of all the relevant ones."""
    folder, relevant = repository(root, reader.prefix), list(filter(is_relevant, reader.objects))
    # Merges and conversions know a file by its blob's name, so no two prefixes may share one.
    blobs = {
        name: folder / "blobs" / _digest(folder.parts[-2:], name, reader.objects[name].version)
        for name in [*relevant, *names]
    }
    snapshot = folder / "snapshots" / _digest(sorted(blobs[name].name for name in relevant))[:40]
    (folder / "blobs").mkdir(parents=True, exist_ok=True)
    with _locked(folder, reader.prefix):
        _remove_leftovers(folder, keep=set(blobs.values()))
        names = [name for name in names if not (snapshot / name).exists()]
        if missing := {name: blobs[name] for name in names if not blobs[name].exists()}:
            remove_dead_downloads(root)
            _check_room(reader, list(missing), root)
            try:
                reader.download(missing)
            except BaseException:
                reader.close()  # It could begin another file.
                _remove_leftovers(folder, keep=set(blobs.values()))
                raise
            reader.check_unchanged(list(blobs), is_relevant)
        for name in names:
            _link(snapshot / name, blobs[name])
    return snapshot


def remove_dead_downloads(root: Path) -> None:
    """Delete the partial files of killed processes. A live download holds its repository's lock."""
    for folder in {path.parents[1] for path in root.glob(f"{_FOLDER}/*/*/blobs/*.incomplete")}:
        with suppress(OSError), FileLock(folder / "lock", blocking=False):  # A timeout is an OSError too.
            for path in folder.glob("blobs/*.incomplete"):
                path.unlink()


@contextmanager
def _locked(folder: Path, prefix: Prefix) -> Iterator[None]:
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another process that is downloading %s.", prefix)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _remove_leftovers(folder: Path, keep: set[Path]) -> None:
    """These are partial files, and whole ones of a failed download whose objects have been replaced since."""
    linked = {path.readlink().name for path in folder.glob("snapshots/**/*") if path.is_symlink()}
    for path in folder.glob("blobs/*"):
        if path not in keep and path.name not in linked:
            path.unlink(missing_ok=True)


def _check_room(reader: Reader, names: list[str], root: Path) -> None:
    size, disk = sum(reader.objects[name].size for name in names), shutil.disk_usage(root / _FOLDER)
    if disk.total and disk.free < size:  # Some network volumes report no sizes.
        raise SetupError(
            f"{reader.prefix} needs {size / 1e9:.1f} GB more, and the disk of {root} has {disk.free / 1e9:.1f} GB "
            "free. Free some, or set SPOUT_CACHE_DIR."
        )


def _link(path: Path, blob: Path) -> None:
    """The link is relative, so that it survives the cache's move into an image."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with suppress(FileExistsError):
            path.symlink_to(os.path.relpath(blob, path.parent))
    except OSError:  # The file system has no links.
        blob.replace(path)


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()
