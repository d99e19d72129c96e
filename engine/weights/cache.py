"""The cache on disk: finding a whole copy in it, and keeping it in order."""

import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from ..request.bucket_url import as_prefix
from ..request.errors import SetupError
from ..settings import Settings
from .adapters import WEIGHTS, is_adapter
from .bucket.copies import cached_snapshot
from .formats import inspect

_TOKENIZERS = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "tiktoken.model",
    "qwen.tiktoken",
    "spiece.model",
)
_LOCK_SECONDS = 0.1  # With 0, WeakFileLock would give up before its first try.


def spare_cache() -> Path:
    """The cache for files that the main one can't take, as when it is read-only. Its path never changes."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "spout").absolute()


def cache_roots(cache: Path) -> list[Path]:
    """The folders to look in, in order. New files go into the last."""
    nearest = next(path for path in (cache, *cache.parents) if os.path.exists(path))
    return [cache] if os.access(nearest, os.W_OK) else [cache, spare_cache()]


def holds_adapter(folder: Path) -> bool:
    return folder.is_dir() and is_adapter(os.listdir(folder))


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZERS)


def note_missing_tokenizer(snapshot: Path, names: Collection[str]) -> None:
    """Record that a commit has no tokenizer as huggingface_hub does, so that its snapshot counts as complete."""
    if not any(name in names for name in _TOKENIZERS):
        for name in _TOKENIZERS:
            _no_tokenizer_mark(snapshot, name).parent.mkdir(parents=True, exist_ok=True)
            _no_tokenizer_mark(snapshot, name).touch()


def _no_tokenizer_mark(snapshot: Path, name: str) -> Path:
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def cached_tokenizer(settings: Settings) -> Path | None:
    """A snapshot with a tokenizer, whether or not it has weights."""
    return next(filter(has_tokenizer, _snapshots_with("config.json", settings)), None)


def cached_folder(settings: Settings) -> Path | None:
    """A complete cached snapshot, if any. Weights download last and atomically, so having them all means complete."""
    for folder in _snapshots_with("config.json", settings):
        with suppress(SetupError):
            checkpoint = inspect(folder, settings.allow_pickle)  # Raises if a file is missing.
            lacks_code = settings.trust_remote_code and "auto_map" in checkpoint.config and not any(folder.glob("*.py"))
            never_had_one = all(_no_tokenizer_mark(folder, name).exists() for name in _TOKENIZERS)
            if not lacks_code and (has_tokenizer(folder) or never_had_one):
                return folder
    return next(filter(holds_adapter, _snapshots_with(WEIGHTS, settings)), None)


def _snapshots_with(file: str, settings: Settings) -> Iterator[Path]:
    if prefix := as_prefix(settings.model_name):
        snapshots = (cached_snapshot(root, prefix) for root in cache_roots(settings.hub_cache))
        yield from (snapshot for snapshot in snapshots if snapshot and (snapshot / file).exists())
        return
    from huggingface_hub import try_to_load_from_cache

    for root in cache_roots(settings.hub_cache):
        for name in _spellings(settings.model_name, root):
            with suppress(ValueError):  # The name is no Hub id.
                if isinstance(path := try_to_load_from_cache(name, file, root, settings.model_revision), str):
                    yield Path(path).parent


def _spellings(name: str, root: Path) -> list[str]:
    """The Hub ignores letter case and its cache doesn't. RunPod caches models under their lower-case names."""
    cached = (folder.name.removeprefix("models--").replace("--", "/") for folder in sorted(root.glob("models--*")))
    return [name, *(other for other in cached if other != name and other.lower() == name.lower())]


def set_ref(snapshot: Path, revision: str) -> None:
    """Atomically point a branch or tag at this snapshot's commit."""
    ref = snapshot.parents[1] / "refs" / revision
    if revision == snapshot.name or (ref.exists() and ref.read_text() == snapshot.name):
        return
    ref.parent.mkdir(parents=True, exist_ok=True)
    # It is written outside refs/, where `hf cache` would take a killed process's file for a branch.
    new = snapshot.parents[1] / f"ref.{uuid.uuid4().hex}.tmp"
    new.write_text(snapshot.name)
    new.replace(ref)


def remove_dead_downloads(repository: Path) -> None:
    """Delete the partial files of killed processes. huggingface_hub neither resumes nor removes them.

    A live download holds the lock of its blob, so its file stays.
    """
    from huggingface_hub.utils import WeakFileLock

    for partial in repository.glob("blobs/*.incomplete"):
        lock = repository.parent / ".locks" / repository.name / f"{partial.name.partition('.')[0]}.lock"
        with suppress(OSError), WeakFileLock(lock, timeout=_LOCK_SECONDS):  # A timeout is an OSError too.
            partial.unlink()
