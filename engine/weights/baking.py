"""A cache inside a Cog project, which `cog push` packs into the image."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# What huggingface_hub, Spout and the compilers write. Anything else in the folder is the user's.
_CACHED = ("models--*", "blobs", ".locks", "CACHEDIR.TAG", "spout")


def is_baked(cache: Path) -> bool:
    """Whether the cache is in a Cog project. A stray cog.yaml doesn't make a project of the home folder."""
    home = Path(os.path.realpath(os.path.expanduser("~")))
    projects = (folder for folder in Path(os.path.realpath(cache)).parents if not home.is_relative_to(folder))
    return any(os.path.isfile(folder / "cog.yaml") for folder in projects)


def make_baked_files_readable(cache: Path) -> None:
    """Let everyone read a baked cache's weights and kernels. Any other cache is left alone.

    `cog predict` writes as root, and `cog push` reads as the user. safetensors and some of the compilers give their
    files mode 0600 whatever the umask is.
    """
    if not is_baked(cache):
        return
    for path in _cached_paths(cache.resolve()):
        with suppress(OSError):  # The file may be gone already, another user's, or on a read-only volume.
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                wanted = 0o555
            elif stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
                wanted = 0o444
            else:  # A link, soft or hard, can lead out of the cache.
                continue
            if wanted & ~status.st_mode:  # In a container, even a redundant chmod copies the file into the top layer.
                os.chmod(path, stat.S_IMODE(status.st_mode) | wanted)


def _cached_paths(cache: Path) -> Iterator[str | Path]:
    tops = [path for pattern in _CACHED for path in cache.glob(pattern) if not path.is_symlink()]
    if tops:
        yield cache
    for top in tops:
        yield top
        for parent, folders, files in os.walk(top):
            yield from (os.path.join(parent, name) for name in folders + files)
