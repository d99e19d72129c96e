"""Where the compilers keep their work, and reusing it from a cache that is read-only or has moved."""

import json
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from ...weights.cache import spare_cache

# Each compiler that a start can run has a cache of its own.
CACHES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
}
_PLACE = "place"


def cache_variables(cache: Path) -> dict[str, str]:
    """Beside the weights, one volume or image folder holds all that a restart needs. But the compilers must write."""
    for root in (cache, spare_cache()):
        if all(_writable(root / "spout" / folder) for folder in CACHES.values()):
            return {name: str(root / "spout" / folder) for name, folder in CACHES.items()}
    return {}


def reuse_compiled(cache: Path) -> None:
    """Call once `cache_variables` are in the environment, and before a compiler runs. A failure only costs time."""
    for name, folder in cache_variables(cache).items():
        if os.environ.get(name) != folder:  # The user has chosen another.
            continue
        if (own := cache / "spout" / CACHES[name]) != Path(folder):
            _copy_missing(own, Path(folder))
        if name == "TRITON_CACHE_DIR":
            _mend_triton_paths(Path(folder), only_if_moved=own == Path(folder))


def _writable(folder: Path) -> bool:
    return os.access(next(path for path in (folder, *folder.parents) if os.path.exists(path)), os.W_OK)


def _copy_missing(source: Path, target: Path) -> None:
    """Links would not do, as the compilers write to some of the files that they have."""
    for parent, _, names in os.walk(source):
        folder = target / os.path.relpath(parent, source)
        for name in names:
            if not (folder / name).exists():
                with suppress(OSError):
                    folder.mkdir(parents=True, exist_ok=True)
                    new = shutil.copy2(Path(parent, name), _temporary(folder))
                    os.chmod(new, os.stat(new).st_mode | 0o600)
                    os.replace(new, folder / name)


def _mend_triton_paths(root: Path, only_if_moved: bool) -> None:
    """Triton lists a kernel's files by their full paths, and compiles it again if they are gone.

    This can go once it stores their names alone.
    """
    with suppress(OSError):
        if only_if_moved and (root / _PLACE).read_bytes() == os.fsencode(root):
            return
    for listing in root.glob("*/__grp__*"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            group = json.loads(listing.read_text())
            here = {name: str(listing.parent / name) for name in group["child_paths"]}
            if here != group["child_paths"]:
                (new := _temporary(listing.parent)).write_text(json.dumps(group | {"child_paths": here}))
                new.replace(listing)
    with suppress(OSError):
        (root / _PLACE).write_bytes(os.fsencode(root))


def _temporary(folder: Path) -> Path:
    """Another start may be reading the same cache, so a file appears whole."""
    return folder / f"{uuid.uuid4().hex}.tmp"
