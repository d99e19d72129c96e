"""From a model's name to a folder and adapters that vLLM can load, downloading and converting only once."""

import errno
import logging
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..errors import SetupError
from ..settings import Device, Settings
from .adapter_base import AdapterBase
from .adapters import (
    CONFIG,
    RANK_LIMITS,
    WEIGHTS,
    Adapter,
    AdapterError,
    check_files,
    is_adapter,
    max_lora_rank,
    read_adapter,
    read_config,
)
from .formats import Checkpoint, check_runnable, inspect, language_config, weight_files

log = logging.getLogger("spout")

SMALL_FILES = (".json", ".jinja", ".model", ".tiktoken", "merges.txt", "vocab.txt")
UNUSED_FILES = ("trainer_state.json", "measurement.json", "_results.json")
# Each place in a batch reserves an adapter's worth of the GPU's memory.
_MOST_LORAS, _CALLERS_LORAS = 8, 4
_COMMIT = re.compile("[0-9a-f]{40}")
_DOWNLOADS_AT_ONCE = 8
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


def configure_hub() -> None:
    """huggingface_hub reads these when it is imported."""
    os.environ.setdefault("HF_XET_HIGH_PERFORMANCE", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


@dataclass(frozen=True, kw_only=True)
class Prepared(Checkpoint):
    """The checkpoint that vLLM loads, and the adapters that go on top of it."""

    tokenizer: Path
    """The folder of the tokenizer to use: the default adapter's, if that has one."""
    draft: Checkpoint | None = None
    """The model that guesses tokens, for speculation."""
    adapters: dict[str, Adapter] = field(default_factory=dict)
    default_adapter: Adapter | None = None
    """The adapter that the model's name stands for. It is in `adapters` too."""
    base: AdapterBase | None = None
    """What adapters are checked against. It is None where the deployment has no use for them."""
    max_lora_rank: int | None = None
    max_loras: int = 0
    """How many different adapters one batch can hold."""


def prepare(
    settings: Settings,
    device: Device | None = None,
    refresh: bool = False,
    while_downloading: Callable[[], object] = lambda: None,
) -> Prepared:
    """A whole cached copy is used without asking the Hub, unless `refresh` is set."""
    configure_hub()
    name, loras, lora_sources, base_model = (
        settings.model_name,
        settings.loras,
        settings.lora_sources,
        settings.base_model,
    )
    rank_limit = settings.engine_args.get("max_lora_rank")
    if rank_limit not in (None, *RANK_LIMITS):
        raise SetupError(f"SPOUT_ENGINE_ARGS: max_lora_rank should be one of {', '.join(map(str, RANK_LIMITS))}.")
    max_rank = rank_limit or RANK_LIMITS[-1]

    def find(source: Settings) -> Path:
        return _find(source, refresh, lambda: _download(source, device, while_downloading))

    try:
        # Adapters come first, so that most of their faults show before a download of gigabytes.
        adapters = {key: _named_adapter(settings, key, source, refresh, max_rank) for key, source in loras.items()}
        if settings.public_name in adapters or name in adapters:
            raise SetupError("SPOUT_LORAS: an adapter has the model's own name. Give it another.")
        draft = _draft(settings, device, refresh) if settings.draft_model else None
        folder, default = find(settings), None
        if _holds_adapter(folder):
            default = read_adapter(name, folder, max_rank)
            adapters = {name: default} | adapters
            settings = _base_settings(settings, default, base_model)
            with _as_base_of(default):
                checkpoint = _checkpoint(find(settings), settings, device)
        elif base_model:
            raise SetupError(f"SPOUT_BASE_MODEL is set, but {name} is not an adapter. Unset it.")
        else:
            checkpoint = _checkpoint(folder, settings, device)
        tokenizer = default.folder if default and _has_tokenizer(default.folder) else checkpoint.folder
        if draft:
            check_draft(draft, checkpoint)
        if not adapters and not lora_sources:
            return Prepared(**vars(checkpoint), tokenizer=tokenizer, draft=draft)
        base = AdapterBase(settings.model_name, checkpoint, tokenizer)
        for adapter in adapters.values():
            base.check(adapter)
            if other := base.other_base(adapter):  # The deployment chose the pair, and names can mislead.
                log.warning("The adapter %s was trained on %s, and runs on %s.", adapter.name, other, base.name)
        return Prepared(
            **vars(checkpoint),
            tokenizer=tokenizer,
            draft=draft,
            adapters=adapters,
            default_adapter=default,
            base=base,
            max_lora_rank=rank_limit or max_lora_rank(adapters.values(), bool(lora_sources)),
            max_loras=settings.engine_args.get("max_loras")
            or min(_MOST_LORAS, len(adapters) + _CALLERS_LORAS * bool(lora_sources)),
        )
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            raise SetupError(f"The disk of {settings.hub_cache} is full. Free some, or set SPOUT_CACHE_DIR.") from None
        raise SetupError(f"Could not prepare {name}: {error}. Check the path, and SPOUT_CACHE_DIR.") from None


def _find(settings: Settings, refresh: bool, download: Callable[[], Path], variable: str = "SPOUT_MODEL") -> Path:
    name = settings.model_name
    if (folder := Path(name).expanduser()).exists():
        return folder
    if name.startswith(("/", ".", "~")):
        raise SetupError(f"There is no folder {name}. {variable} is a folder or a Hub id, like owner/name.")
    return (not (refresh and _online()) and cached_folder(settings)) or download()


def _checkpoint(folder: Path, settings: Settings, device: Device | None) -> Checkpoint:
    checkpoint = inspect(folder.absolute(), settings.allow_pickle)
    check_runnable(checkpoint.folder, settings, device)
    if checkpoint.format != "exl2":
        return checkpoint
    from .convert import convert

    return inspect(convert(checkpoint, settings.hub_cache / "spout/converted"))


def _draft(settings: Settings, device: Device | None, refresh: bool) -> Checkpoint:
    settings = settings_for(settings, str(settings.draft_model))
    try:
        return _checkpoint(_find(settings, refresh, lambda: _download(settings, device), "It"), settings, device)
    except SetupError as error:
        raise SetupError(f"SPOUT_SPECULATION should be ngram, off or a draft model. {error}") from None


def check_draft(draft: Checkpoint, model: Checkpoint) -> None:
    ours, theirs = (language_config(one.config).get("vocab_size") for one in (draft, model))
    if ours and theirs and ours != theirs:
        raise SetupError(
            f"SPOUT_SPECULATION: the draft has a vocabulary of {ours:,} tokens, and the model one of {theirs:,}. "
            "Choose a draft with the model's tokenizer."
        )


def _named_adapter(settings: Settings, name: str, source: str, refresh: bool, max_rank: int) -> Adapter:
    settings = settings_for(settings, source)
    folder = _find(settings, refresh, lambda: _download(settings, adapter_only=True), "An entry of SPOUT_LORAS")
    if not folder.is_dir():
        raise AdapterError(name, f"is a file. Name the folder that holds {CONFIG}")
    return read_adapter(name, folder, max_rank)


def _base_settings(settings: Settings, adapter: Adapter, override: str | None) -> Settings:
    if override:
        return settings_for(settings, override)
    if not adapter.config.base_model_name_or_path:
        raise AdapterError(adapter.name, "doesn't name its base. Set SPOUT_BASE_MODEL")
    return settings_for(settings, adapter.config.base_model_name_or_path, adapter.config.revision)


@contextmanager
def _as_base_of(adapter: Adapter) -> Iterator[None]:
    """The user may never have typed the name that an error is about."""
    try:
        yield
    except SetupError as error:
        problem = str(error).replace("SPOUT_MODEL", "SPOUT_BASE_MODEL")
        raise SetupError(
            f"The base of {adapter.name} can't be used; SPOUT_BASE_MODEL names another. {problem}"
        ) from None


def settings_for(settings: Settings, source: str, revision: str | None = None) -> Settings:
    """The same settings, for another folder or Hub id. An id can end in @REVISION."""
    if "@" in source and not source.startswith(("/", ".", "~")) and not Path(source).exists():
        source, _, revision = source.partition("@")
    arguments = {name: value for name, value in settings.engine_args.items() if name not in ("model", "revision")}
    return settings.model_copy(update={"model": source, "revision": revision or None, "engine_args": arguments})


def _holds_adapter(folder: Path) -> bool:
    return folder.is_dir() and is_adapter(os.listdir(folder))


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _TOKENIZERS)


def _online() -> bool:
    from huggingface_hub import is_offline_mode

    return not is_offline_mode()


def cached_folder(settings: Settings) -> Path | None:
    """Weights are downloaded last, and each file appears whole, so a copy that has them all is complete."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(SetupError, ValueError):
        config = try_to_load_from_cache(settings.model_name, "config.json", settings.hub_cache, settings.model_revision)
        if isinstance(config, str):
            folder = Path(config).parent
            checkpoint = inspect(folder, settings.allow_pickle)  # Raises if a file is missing.
            lacks_code = settings.trust_remote_code and "auto_map" in checkpoint.config and not any(folder.glob("*.py"))
            if not lacks_code and _has_tokenizer(folder):
                return folder
    with suppress(ValueError):
        weights = try_to_load_from_cache(settings.model_name, WEIGHTS, settings.hub_cache, settings.model_revision)
        if isinstance(weights, str) and _holds_adapter(Path(weights).parent):
            return Path(weights).parent
    return None


def download_files(name: str, files: list[str], revision: str | None = None, cache: Path | None = None) -> Path:
    """The folder of these files, which is named after their commit. The first, at the top level, settles that commit.

    `snapshot_download` would list the repository again at each call, which some mirrors can't do for a commit.
    """
    from huggingface_hub import hf_hub_download

    download = partial(hf_hub_download, name, cache_dir=cache)
    if not (revision and _COMMIT.fullmatch(revision)):
        revision = Path(download(files[0], revision=revision)).parent.name
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
        first, *_ = threads.map(partial(download, revision=revision), files)
    return Path(first).parent


def _download(
    settings: Settings,
    device: Device | None = None,
    while_downloading: Callable[[], object] = lambda: None,
    adapter_only: bool = False,
) -> Path:
    from huggingface_hub import HfApi, errors

    name, revision = settings.model_name, settings.model_revision
    download = partial(download_files, name, cache=settings.hub_cache)
    try:
        names = [file.rfilename for file in HfApi().model_info(name, revision=revision).siblings or []]
        endings = (*SMALL_FILES, ".py") if settings.trust_remote_code else SMALL_FILES
        log.info("Fetching %s into %s.", name, settings.hub_cache)
        small = [
            file for file in names if "/" not in file and file.endswith(endings) and not file.endswith(UNUSED_FILES)
        ]
        small += [file for file in names if file.startswith("additional_chat_templates/") and file.endswith(".jinja")]
        if adapter_only or is_adapter(names):
            check_files(names, name)
            if not is_adapter(names):  # Its cached copy would later pass for the whole repository.
                raise AdapterError(name, "shares its repository with a whole model. Download it, and name its folder")
            read_config(name, folder := download(small, revision))
            return download([WEIGHTS], folder.name)
        if "config.json" not in small:
            weight_files(names, settings.hub_cache, name, settings.allow_pickle)  # This knows GGUF and pickles.
            raise SetupError(f"{name} lacks config.json. Choose another revision or checkpoint.")
        folder = download(small, revision)
        weights = weight_files(names, folder, name, settings.allow_pickle)
        check_runnable(folder, settings, device)
        while_downloading()
        return download([file for file in weights if file in names], folder.name)  # `inspect` names a missing one.
    except errors.OfflineModeIsEnabled:
        raise SetupError(
            f"HF_HUB_OFFLINE is set, and {settings.hub_cache} has no whole copy of {name}. "
            "Run `spout fetch` while online, or set SPOUT_CACHE_DIR to where the copy is."
        ) from None
    except errors.GatedRepoError:
        raise SetupError(f"{name} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise SetupError(f"{name} has no revision {revision}. Check SPOUT_REVISION, or what follows @.") from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = getattr(getattr(error, "response", None), "status_code", 404)
        if status not in (401, 403, 404):
            raise SetupError(f"The Hub answered {status} for {name}. Try again later.") from None
        raise SetupError(
            f"{name} is neither a folder nor a model that the Hub offers. Check the spelling; "
            "if it is private, set HF_TOKEN."
        ) from None
    except SetupError:
        raise
    except Exception as error:  # The HTTP client and hf_xet each have their own types.
        if isinstance(error, OSError) and error.errno:
            raise
        if "No space left" in str(error):
            raise OSError(errno.ENOSPC, "No space left") from None
        # Only the type is shown: the message can hold a signed URL or the token's header.
        raise SetupError(
            f"Could not download {name} ({type(error).__name__}). Check the network and HF_TOKEN, then try again."
        ) from None
