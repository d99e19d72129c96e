"""Downloading the files that a model or an adapter needs into the cache, from the Hub or a bucket."""

import errno
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ..request.bucket_url import as_prefix
from ..request.errors import SetupError
from ..settings import Device, Settings
from .adapters import WEIGHTS, AdapterError, check_files, is_adapter, read_config, read_peft_config
from .bucket.copies import download_snapshot
from .bucket.reader import reading
from .cache import note_missing_tokenizer, remove_dead_downloads
from .formats import INDEXES, check_runnable, may_be_weights, read_json, read_quantization, weight_files
from .hub import cause_of, check_offered, list_repository, with_retries

log = logging.getLogger("spout")

_SMALL_FILES = (".json", ".jinja", ".model", ".tiktoken", "merges.txt", "vocab.txt")
_UNUSED_FILES = ("trainer_state.json", "measurement.json", "_results.json")
_DOWNLOADS_AT_ONCE = 8
# A prefix can also hold a data set of JSON files, which would all count as a model's small files.
_MAX_SMALL_FILES = 1000

Get = Callable[[list[str]], Path]


def is_small_file(name: str, with_code: bool) -> bool:
    """Whether a start reads this file, other than as weights. `name` is relative to the checkpoint."""
    if "/" in name:
        return name.startswith("additional_chat_templates/") and name.endswith(".jinja")
    return (name.endswith(_SMALL_FILES) or (with_code and name.endswith(".py"))) and not name.endswith(_UNUSED_FILES)


def download(
    settings: Settings,
    cache: Path,
    device: Device | None,
    while_downloading: Callable[[Path], object],
    adapter_only: bool,
) -> Path:
    """The snapshot of the newest files. The cache's ref stays on the old one until `set_ref` moves it."""
    name = settings.model_name
    with _opened(settings, cache) as (names, get):
        small = [file for file in names if is_small_file(file, settings.trust_remote_code)]
        log.info("Fetching %s into %s.", name, cache)
        if adapter_only or is_adapter(names):
            check_files(names, name)
            if not is_adapter(names):  # A cached adapter would later be mistaken for the whole repository.
                raise AdapterError(name, "shares its repository with a whole model. Download it, and name its folder")
            (read_config if adapter_only else read_peft_config)(name, get(small))
            return get([WEIGHTS])
        if "config.json" not in small:
            weight_files(names, cache, name, settings.allow_pickle)  # Raises a more specific error for GGUF or pickles.
            raise SetupError(f"{name} lacks config.json. Choose another revision or checkpoint.")
        folder = get(small)
        weights = weight_files(names, folder, name, settings.allow_pickle)
        if missing := [file[:200] for file in weights if file not in names]:
            raise SetupError(f"{name} lacks {', '.join(missing[:3])}. Choose another revision or checkpoint.")
        if not _may_be_merged_qlora(folder, name):
            check_runnable(folder, settings, device)
        note_missing_tokenizer(folder, names)
        while_downloading(folder)
        return get(weights)


def download_tokenizer(settings: Settings, cache: Path) -> Path:
    """A snapshot with a model's small files, and none of its weights."""
    with _opened(settings, cache) as (names, get):
        small = [file for file in names if is_small_file(file, settings.trust_remote_code)]
        # config.json comes last, as a snapshot that has it is taken to have the whole tokenizer.
        get([file for file in small if file != "config.json"])
        return get(small)


@contextmanager
def _opened(settings: Settings, cache: Path) -> Iterator[tuple[list[str], Get]]:
    """The names of a model's files, and a function that downloads some of them and returns their snapshot."""
    if not (prefix := as_prefix(settings.model_name)):
        with _explained(settings):
            commit, names = _listing(settings)
            yield names, partial(download_files, settings.model_name, commit, cache=cache)
        return
    with reading(prefix) as reader:
        small = [name for name in reader.objects if is_small_file(name, settings.trust_remote_code)]
        if len(small) > _MAX_SMALL_FILES:
            raise SetupError(f"{prefix} has {len(small):,} JSON and other small files. Give the model its own prefix.")

        def is_relevant(name: str) -> bool:
            return is_small_file(name, settings.trust_remote_code) or may_be_weights(name)

        yield reader.names, partial(download_snapshot, reader, cache, is_relevant)


def _listing(settings: Settings) -> tuple[str, list[str]]:
    listing = list_repository(settings.model_name, settings.model_revision)
    if not listing.sha:
        raise SetupError(f"The Hub's listing of {settings.model_name} names no commit. Check HF_ENDPOINT.")
    return listing.sha, [file.rfilename for file in listing.siblings or []]


def _may_be_merged_qlora(folder: Path, name: str) -> bool:
    """Such a model's config can still say bitsandbytes, and then only its tensors tell."""
    if read_quantization(folder)[0].get("quant_method") != "bitsandbytes" or "bnb" in name.lower():
        return False
    tensors = read_json(folder / INDEXES[".safetensors"]).get("weight_map", {})
    return not any(tensor.endswith((".absmax", ".SCB")) for tensor in tensors)


def download_files(name: str, commit: str, files: list[str], cache: Path) -> Path:
    """Download into the commit's snapshot. Given a branch, huggingface_hub would move its ref at the first file.

    `snapshot_download` would list the repository again at each call, which some mirrors can't do for a commit.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.file_download import repo_folder_name

    def get(file: str) -> str:
        return with_retries(lambda: hf_hub_download(name, file, revision=commit, cache_dir=cache))

    repository = cache / repo_folder_name(repo_id=name, repo_type="model")
    remove_dead_downloads(repository)  # Frees disk space for this download.
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
        list(threads.map(get, files))
    remove_dead_downloads(repository)  # A process that this download waited for may have been killed since.
    return repository / "snapshots" / commit


@contextmanager
def _explained(settings: Settings) -> Iterator[None]:
    from huggingface_hub import errors

    name = settings.model_name
    try:
        yield
    except SetupError:
        raise
    except errors.OfflineModeIsEnabled:
        raise SetupError(
            f"HF_HUB_OFFLINE is set, and {settings.hub_cache} has no whole copy of {name}. "
            "Run `spout fetch` while online, or set SPOUT_CACHE_DIR to where the copy is."
        ) from None
    except errors.GatedRepoError:
        raise SetupError(f"{name} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise SetupError(
            f"{name} has no revision {settings.model_revision}. Check SPOUT_REVISION, or what follows @."
        ) from None
    except Exception as error:  # The HTTP client and hf_xet each have their own types.
        check_offered(name, error)
        if isinstance(error, OSError) and error.errno:
            raise
        if "No space left" in str(error):
            raise OSError(errno.ENOSPC, "No space left") from None
        raise SetupError(
            f"Could not download {name}: {cause_of(error)}. Check the network and HF_TOKEN, then try again."
        ) from None
