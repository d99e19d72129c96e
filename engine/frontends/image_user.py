"""Drops root in the worker's image, which starts as root because a RunPod volume may be writable only by root."""

import logging
import os
import pwd
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..settings import Settings

log = logging.getLogger("spout")

# The Dockerfiles set it. Without it, nothing here has any effect.
VARIABLE = "WORKER_USER"
# Each of these can name a cache outside Spout's own and the home folder, which the user must be able to write too.
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE", "XDG_CACHE_HOME", "VLLM_CACHE_ROOT"),
    *("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE", "CUDA_CACHE_PATH"),
)
_SECRET_FILES = (
    *("HF_TOKEN_PATH", "GOOGLE_APPLICATION_CREDENTIALS"),
    *("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
)
_PATH_SETTINGS = {"model", "base_model", "speculation", "template", "loras", "engine_args"}


def leave_root(settings: Settings, started_in: str = ".") -> None:
    """Run this command again as the image's user, unless only root can use its files. No file's mode is changed."""
    if not (name := os.environ.get(VARIABLE)):
        return
    if os.geteuid():
        _provide_home(name)
        return
    try:
        user = pwd.getpwnam(name)
    except KeyError:
        log.warning("Running as root, because the image has no user %s (%s).", name, VARIABLE)
        return
    if not user.pw_uid:
        return
    if reason := obstacle(settings, user):
        log.warning("Running as root, because the user %s (uid %d) %s.", name, user.pw_uid, reason)
        return
    os.chdir(started_in)
    os.setgroups(_groups())
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    # Without an exec, /proc/PID would stay root's, and vLLM's processes reach their sockets through it.
    variables = os.environ | {"HOME": user.pw_dir, "USER": name, "LOGNAME": name}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def obstacle(settings: Settings, user: pwd.struct_passwd) -> str | None:
    """Why `user` can't run the server, such as a file that only root can read. None if nothing prevents it."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_checking_as(user))
        except OSError as error:
            return f"can't be switched to in this container: {error.strerror}"
        for path, mode in _needs(settings):
            if not os.access(path, mode) and path.exists():
                return f"can't {'write to' if mode & os.W_OK else 'read'} {path}"
    return None


@contextmanager
def _checking_as(user: pwd.struct_passwd) -> Iterator[None]:
    """Change only the real ids. `os.access` then answers for `user`, while root can still list every folder."""
    with ExitStack() as undo:
        groups = os.getgroups()
        os.setgroups(_groups())
        undo.callback(os.setgroups, groups)
        for read, change, number in ((os.getgid, os.setresgid, user.pw_gid), (os.getuid, os.setresuid, user.pw_uid)):
            before = read()
            change(number, -1, -1)
            undo.callback(change, before, -1, -1)
        yield


def _groups() -> list[int]:
    """The supplementary groups to keep: those from `docker run --group-add`, without root's."""
    return [group for group in os.getgroups() if group]


def _needs(settings: Settings) -> Iterator[tuple[Path, int]]:
    caches = [Path(folder).expanduser() for name in _CACHE_VARIABLES if (folder := os.environ.get(name))]
    if settings.cache_dir or settings.runpod_volume or settings.engine_args.get("download_dir"):
        caches.insert(0, settings.hub_cache)
    # The default cache moves with the home folder, unless one was mounted or baked into root's.
    if (default := Path.home() / ".cache/huggingface").exists():
        caches.append(default)
    for cache in caches:
        if cache.exists():
            yield from _tree(cache, written=True)
        else:
            yield _need(next(folder for folder in cache.absolute().parents if folder.exists()), written=True)
    yield Path(sys.executable), os.R_OK
    sources, secrets = settings.model_dump(include=_PATH_SETTINGS), list(map(os.environ.get, _SECRET_FILES))
    if "://" in str(sources):
        secrets += ["~/.aws", "~/.config/gcloud"]
    for source in _paths([sources, secrets]):
        yield from _tree(source, written=False)
    for device in Path("/dev").glob("nvidia*"):
        if device.is_char_device():
            yield device, os.R_OK | os.W_OK


def _paths(value: Any) -> Iterator[Path]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths(item)
    elif value and isinstance(value, str) and os.path.exists(path := os.path.expanduser(value)):
        yield Path(path)


def _tree(top: Path, written: bool) -> Iterator[tuple[Path, int]]:
    yield _need(top, written)
    for folder, folders, files in os.walk(top):
        for name in (*folders, *files):
            yield _need(Path(folder, name), written)


def _need(path: Path, written: bool) -> tuple[Path, int]:
    """The access that a start needs to `path`.

    In a cache, only folders and lock files are written, as other files are replaced whole. A read-only mount needs no
    write access, since root has none there either.
    """
    is_folder = path.is_dir()
    writes = written and (is_folder or (path.name.endswith("lock") and path.exists()))
    if writes and os.statvfs(path).f_flag & os.ST_RDONLY:
        writes = False
    return path, os.R_OK | (os.X_OK if is_folder else 0) | (os.W_OK if writes else 0)


def _provide_home(name: str) -> None:
    """`docker run --user 1234` gives no home for the compilers' caches, and no user's name, which torch asks for."""
    home = os.path.expanduser("~")
    if not os.access(home, os.W_OK):
        os.environ["HOME"] = tempfile.mkdtemp(prefix="spout-home-")
        if os.path.isdir(mounted := os.path.join(home, ".cache/huggingface")):
            os.environ.setdefault("HF_HOME", mounted)
    os.environ.setdefault("USER", name)
