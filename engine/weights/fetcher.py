"""Finding or downloading each part of one deployment, and making it fit to load."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..request.bucket_url import as_prefix, checked_prefix, is_url, printable
from ..request.errors import SetupError
from ..settings import Device, Settings
from .base_name import named_base, usable_base
from .bucket import copies
from .bucket.failures import BucketError
from .cache import (
    cached_folder,
    cached_tokenizer,
    has_tokenizer,
    remove_dead_downloads,
    set_ref,
)
from .download import download, download_tokenizer
from .formats import Checkpoint, check_runnable, inspect, read_json
from .repair import with_plain_names, with_repaired_config
from .selection import with_only_chosen_files
from .shape import language_config
from .tokenizer import TOKENIZER_CONFIG, tokenizer_folder

log = logging.getLogger("spout")


@dataclass
class Fetcher:
    roots: list[Path]
    device: Device | None
    refresh: bool
    while_downloading: Callable[[Path], object]
    cached_only: bool
    _downloaded: list[tuple[Path, str]] = field(default_factory=list)

    def find(self, settings: Settings, variable: str = "SPOUT_MODEL", adapter_only: bool = False) -> Path:
        name = settings.model_name
        if (folder := Path(name).expanduser()).exists():
            return folder
        if name.startswith(("/", ".", "~")):
            raise SetupError(
                f"There is no folder {name}. {variable} is a folder, a Hub id like owner/name, or a bucket's URL."
            )
        if not self.refreshes(settings) and (snapshot := cached_folder(settings)):
            if is_url(name):
                copies.remove_dead_downloads(self.roots[-1])
            else:
                remove_dead_downloads(snapshot.parents[1])
            return snapshot
        if self.cached_only:
            raise SetupError(f"{name} is not in the cache.")
        try:
            snapshot = download(settings, self.roots[-1], self.device, self.while_downloading, adapter_only)
        except BucketError as error:
            if self.has_other_copy(settings):
                raise BucketError(f"{error} The cache has a copy from another endpoint. Set that to use it.") from None
            raise
        self._downloaded.append((snapshot, settings.model_revision or "main"))
        return snapshot

    def on_disk(self, settings: Settings) -> Path | None:
        """What `find` returns, if that needs no download."""
        if (folder := Path(settings.model_name).expanduser()).exists():
            return folder
        return None if self.refreshes(settings) else cached_folder(settings)

    def refreshes(self, settings: Settings) -> bool:
        """HF_HUB_OFFLINE says nothing of a bucket, which may be inside a closed network."""
        return self.refresh and (is_url(settings.model_name) or _online())

    def has_other_copy(self, settings: Settings) -> bool:
        """Whether the cache has this bucket's URL from another endpoint."""
        prefix = as_prefix(settings.model_name)
        return bool(prefix and any(copies.other_endpoints(root, prefix) for root in self.roots))

    def checkpoint(self, folder: Path, settings: Settings) -> Checkpoint:
        saved = inspect(folder.absolute(), settings.allow_pickle)
        if saved.format == "exl2":
            from .convert import convert

            check_runnable(saved.folder, settings, self.device)
            return inspect(convert(saved, self.roots))
        checkpoint = with_repaired_config(saved)
        if checkpoint.format != "plain":
            check_runnable(saved.folder, settings, self.device)
        if keys := [key for key in saved.config | checkpoint.config if _differs(key, saved, checkpoint)]:
            log.warning("The weights of %s overrule its config on %s.", settings.model_name, ", ".join(keys))
        return with_only_chosen_files(with_plain_names(checkpoint, self.roots), settings.hub_cache)

    def tokenizer(self, folders: list[Path], checkpoint: Checkpoint, settings: Settings) -> Path:
        """`folders` are an adapter's, if there is one, and the whole model's."""
        if checkpoint.format == "gguf" or "tokenizer" in settings.engine_args:
            return checkpoint.folder
        if not any(map(has_tokenizer, folders)):
            if "auto_map" in read_json(folders[-1] / TOKENIZER_CONFIG):  # Its code knows its files.
                return folders[-1]
            folders = [*folders, self._tokenizer_of_base(folders[-1], checkpoint, settings)]
        return tokenizer_folder(folders, checkpoint.config, self.roots, settings.trust_remote_code)

    def _tokenizer_of_base(self, folder: Path, checkpoint: Checkpoint, settings: Settings) -> Path:
        lacks, advice = f"{settings.model_name} has no tokenizer", "Save it there with tokenizer.save_pretrained()."
        if not (name := named_base(folder, checkpoint.config)):
            raise SetupError(f"{lacks}, and its config names no base to take one from. {advice}")
        if printable(name) != name:
            raise SetupError(f"{lacks}, and its config names a URL as its base that is no bucket's. {advice}")
        base = settings_for(settings, *usable_base(name))
        found = path if (path := Path(base.model_name).expanduser()).is_dir() else cached_tokenizer(base)
        if not found and not self.cached_only and not base.model_name.startswith(("/", ".", "~")):
            try:
                found = download_tokenizer(base, self.roots[-1])
            except SetupError as error:
                raise SetupError(f"{lacks}, and that of its base can't be fetched. {error}") from None
            self._downloaded.append((found, base.model_revision or "main"))
        if not found or not has_tokenizer(found):
            raise SetupError(f"{lacks}, and none was found for its base, {name}. {advice}")
        configs = (checkpoint.config, read_json(found / "config.json"))
        ours, theirs = (language_config(config).get("vocab_size") for config in configs)
        if ours and theirs and ours != theirs:
            raise SetupError(f"{lacks}, and it has {ours} tokens where its base, {name}, has {theirs}. {advice}")
        log.warning("%s, so that of its base, %s, is used.", lacks, base.model_name)
        return found

    def move_refs(self) -> None:
        """Call once every part is whole and checked. Until then, a start finds the old commits of them all."""
        for snapshot, revision in reversed(self._downloaded):  # A base's ref moves before its adapter's.
            set_ref(snapshot, revision)


def _differs(key: str, one: Checkpoint, other: Checkpoint) -> bool:
    return repr(one.config.get(key)) != repr(other.config.get(key))


def settings_for(settings: Settings, source: str, revision: str | None = None) -> Settings:
    """The same settings, for another folder, bucket or Hub id. An id can end in @REVISION."""
    if is_url(source):
        source = str(checked_prefix(source, "The name of the model"))
    elif "@" in source and not source.startswith(("/", ".", "~")) and not Path(source).exists():
        source, _, revision = source.partition("@")
    arguments = {name: value for name, value in settings.engine_args.items() if name not in ("model", "revision")}
    return settings.model_copy(update={"model": source, "revision": revision or None, "engine_args": arguments})


def _online() -> bool:
    from huggingface_hub import is_offline_mode

    return not is_offline_mode()
