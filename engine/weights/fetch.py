"""From a model's name to a folder that vLLM can load, downloading and converting only once."""

import errno
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..errors import SetupError
from ..settings import Device, Settings
from .formats import Checkpoint, check_runnable, inspect, weight_files

log = logging.getLogger("spout")

_SMALL_FILES = (".json", ".jinja", ".model", ".tiktoken", "merges.txt", "vocab.txt")
_UNUSED = ("trainer_state.json", "measurement.json", "_results.json")
_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


def configure_hub() -> None:
    """huggingface_hub reads these when it is imported."""
    os.environ.setdefault("HF_XET_HIGH_PERFORMANCE", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def prepare(
    settings: Settings,
    device: Device | None = None,
    refresh: bool = False,
    while_downloading: Callable[[], object] = lambda: None,
) -> Checkpoint:
    """A whole cached copy is used without asking the Hub, unless `refresh` is set."""
    configure_hub()
    name = settings.model_name
    folder = Path(name).expanduser()
    try:
        if not folder.exists():
            if name.startswith(("/", ".", "~")):
                raise SetupError(f"There is no folder {name}. SPOUT_MODEL is a folder or a Hub id, like owner/name.")
            folder = (not (refresh and _online()) and _cached(settings)) or _download(
                settings, device, while_downloading
            )
        checkpoint = inspect(folder.absolute(), settings.allow_pickle)
        check_runnable(checkpoint.folder, settings, device)
        if checkpoint.format != "exl2":
            return checkpoint
        from .convert import convert

        return inspect(convert(checkpoint, settings.hub_cache / "spout/converted"))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            raise SetupError(f"The disk of {settings.hub_cache} is full. Free some, or set SPOUT_CACHE_DIR.") from None
        raise SetupError(f"Could not prepare {name}: {error}. Check the path, and SPOUT_CACHE_DIR.") from None


def _online() -> bool:
    from huggingface_hub import is_offline_mode

    return not is_offline_mode()


def _cached(settings: Settings) -> Path | None:
    """Weights are downloaded last, and each file appears whole, so a copy that has them all is complete."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(SetupError, ValueError):
        config = try_to_load_from_cache(settings.model_name, "config.json", settings.hub_cache, settings.model_revision)
        if isinstance(config, str):
            folder = Path(config).parent
            checkpoint = inspect(folder, settings.allow_pickle)  # Raises if a file is missing.
            lacks_code = settings.trust_remote_code and "auto_map" in checkpoint.config and not any(folder.glob("*.py"))
            if not lacks_code and any((folder / name).exists() for name in _TOKENIZERS):
                return folder
    return None


def _download(settings: Settings, device: Device | None, while_downloading: Callable[[], object]) -> Path:
    from huggingface_hub import HfApi, errors, snapshot_download

    name, revision = settings.model_name, settings.model_revision

    def download(files: list[str]) -> Path:
        return Path(snapshot_download(name, revision=revision, cache_dir=settings.hub_cache, allow_patterns=files))

    try:
        names = [file.rfilename for file in HfApi().model_info(name, revision=revision).siblings or []]
        endings = (*_SMALL_FILES, ".py") if settings.trust_remote_code else _SMALL_FILES
        log.info("Fetching %s into %s.", name, settings.hub_cache)
        small = [file for file in names if "/" not in file and file.endswith(endings) and not file.endswith(_UNUSED)]
        folder = download(small)
        weights = weight_files(names, folder, name, settings.allow_pickle)
        check_runnable(folder, settings, device)
        while_downloading()
        return download(small + weights)  # The branch may have moved meanwhile.
    except errors.OfflineModeIsEnabled:
        raise SetupError(
            f"HF_HUB_OFFLINE is set, and {settings.hub_cache} has no whole copy of {name}. "
            "Run `spout fetch` while online, or set SPOUT_CACHE_DIR to where the copy is."
        ) from None
    except errors.GatedRepoError:
        raise SetupError(f"{name} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise SetupError(f"{name} has no revision {revision}. Check SPOUT_REVISION.") from None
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
