"""What a model or an adapter is, from its small files alone. No weights are downloaded."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ..request.bucket_url import Prefix, as_prefix
from ..request.errors import SetupError
from ..request.types import Json
from ..settings import Settings
from .adapters import (
    CONFIG,
    WEIGHTS,
    NeedsMerge,
    PeftConfig,
    check_files,
    is_adapter,
    read_adapter,
    read_chat_templates,
    read_config,
    read_peft_config,
    read_tensors,
)
from .bucket.failures import BucketError, Unreachable
from .bucket.reader import reading
from .cache import cached_folder
from .derived import RECORD
from .download import is_small_file
from .fetcher import settings_for
from .formats import INDEXES, Checkpoint, check_runnable, inspect, read_json, read_quantization, weight_files
from .generation_config import GENERATION_CONFIG, read_sampling_defaults
from .hub import cause_of, check_offered, configure_hub, list_repository, with_retries
from .lineage import quantised_from
from .repair import with_repaired_config

_DESCRIPTIVE = (
    *(CONFIG, "config.json", "quantize_config.json", "quant_config.json", *INDEXES.values()),
    *("tokenizer_config.json", "chat_template.jinja", "chat_template.json", GENERATION_CONFIG, RECORD),
)


@dataclass
class Preview:
    name: str
    checkpoint: Checkpoint | None = None
    """Its config and format. The files of a model on the Hub or in a bucket are not on this machine."""
    adapter: PeftConfig | None = None
    merge_reason: str | None = None
    """Why the adapter has to be merged, if its own files show that."""
    quantised_from: str | None = None
    weight_bytes: int = 0
    chat_template: str = ""
    sampling_defaults: Json = field(default_factory=dict)
    local_files: list[Path] = field(default_factory=list)
    """For a folder or file on this machine, what a start reads of it."""
    restriction: str | None = None
    """Where a download needs a token, the reason: gated or private."""
    unread: str | None = None
    """Why the model's files could not be read, if they couldn't."""

    @property
    def config(self) -> Json:
        return self.checkpoint.config if self.checkpoint else {}


def preview(settings: Settings, scratch: Path, as_adapter: bool = False) -> Preview:
    """Raise `SetupError` for what no GPU could run. Downloaded files go into the new folder `scratch`."""
    name = settings.model_name
    if prefix := as_prefix(name):
        return _from_bucket(settings, prefix, scratch, as_adapter)
    if (path := Path(name).expanduser()).exists():
        found = _from_folder(settings, path, as_adapter)
        found.local_files = _needed_files(path, found, settings.trust_remote_code)
        return found
    if name.startswith(("/", ".", "~")):
        raise SetupError(f"There is no folder {name}. Name a folder, or a Hub id like owner/name.")
    return _from_hub(settings, scratch, as_adapter)


def preview_other(
    settings: Settings, source: str, scratch: Path, revision: str | None = None, as_adapter: bool = False
) -> Preview:
    """The same for a base or an adapter, whose Hub id can end in @REVISION."""
    return preview(settings_for(settings, source, revision), scratch, as_adapter)


def _from_folder(settings: Settings, path: Path, as_adapter: bool) -> Preview:
    name = settings.model_name
    if path.is_file():
        if path.suffix != ".gguf" or as_adapter:
            raise SetupError(f"{name} is a file. Name the folder that holds {CONFIG if as_adapter else 'config.json'}.")
        return Preview(name, Checkpoint(path, [path], {}, "gguf", {}), weight_bytes=path.stat().st_size)
    if as_adapter or is_adapter([entry.name for entry in path.iterdir()]):
        found = Preview(name)
        with _noting_a_merge(found, path, as_adapter):
            found.adapter = read_adapter(name, path).config
        read_tensors(name, path)
    else:
        checkpoint = with_repaired_config(inspect(path, settings.allow_pickle))
        _check_runnable(checkpoint, settings)
        found = Preview(name, checkpoint, weight_bytes=checkpoint.weight_bytes, quantised_from=quantised_from(path))
    return replace(found, chat_template=_template(path), sampling_defaults=read_sampling_defaults(path))


@contextmanager
def _noting_a_merge(found: Preview, folder: Path, as_adapter: bool) -> Iterator[None]:
    """Only an adapter that is the model itself can be merged."""
    try:
        yield
    except NeedsMerge as error:
        if as_adapter:
            raise
        found.adapter, found.merge_reason = read_peft_config(found.name, folder), error.reason


def _needed_files(path: Path, found: Preview, with_code: bool) -> list[Path]:
    """The files that a start reads, without the optimiser state, logs and old checkpoints of a trainer's folder."""
    weights = found.checkpoint.files if found.checkpoint else [path / WEIGHTS]
    if path.is_file():
        return weights
    small = [
        file
        for file in sorted(path.iterdir())
        if file.is_file()
        and (is_small_file(file.name, with_code) or file.name.startswith(("LICENSE", "NOTICE")))
        and not file.name.startswith(".")
    ]
    return [*small, *sorted(path.glob("additional_chat_templates/*.jinja")), *weights]


def _from_hub(settings: Settings, scratch: Path, as_adapter: bool) -> Preview:
    configure_hub()
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.utils import disable_progress_bars

    name, revision = settings.model_name, settings.model_revision
    found = Preview(name)
    try:
        info = list_repository(name, revision, sizes=True)
        found.restriction = "gated" if info.gated else "private" if info.private else None
        sizes = {file.rfilename: file.size for file in info.siblings or []}
        scratch.mkdir(parents=True)
        # These bypass the cache, where a newer commit's config would hide a complete copy of an older commit.
        with disable_progress_bars():
            for file in sizes.keys() & _DESCRIPTIVE:
                with_retries(partial(hf_hub_download, name, file, revision=info.sha, local_dir=scratch))
        for file in _describe(found, settings, sizes, scratch, as_adapter):  # Some mirrors list no sizes.
            url = hf_hub_url(name, file, revision=info.sha)
            found.weight_bytes += sizes[file] or with_retries(partial(get_hf_file_metadata, url)).size or 0
    except errors.GatedRepoError:
        found.restriction, found.unread = "gated", "this machine has no HF_TOKEN that has accepted its terms"
    except errors.RevisionNotFoundError:
        raise SetupError(f"{name} has no revision {revision}. Check --revision, or what follows @.") from None
    except errors.OfflineModeIsEnabled:
        found.unread = "HF_HUB_OFFLINE is set"
    except SetupError:
        raise
    except Exception as error:  # The HTTP client has its own types.
        check_offered(name, error)
        found.unread = cause_of(error)
    if found.unread:
        cached = cached_folder(settings)
        if cached:
            return replace(_from_folder(settings, cached, as_adapter), restriction=found.restriction)
        return replace(found, checkpoint=None)
    return found


def _from_bucket(settings: Settings, prefix: Prefix, scratch: Path, as_adapter: bool) -> Preview:
    found = Preview(settings.model_name)
    try:
        with reading(prefix) as reader:
            scratch.mkdir(parents=True)
            reader.download({name: scratch / name for name in reader.objects.keys() & _DESCRIPTIVE})
    except BucketError as error:
        if cached := cached_folder(settings):
            return _from_folder(settings, cached, as_adapter)
        if isinstance(error, Unreachable):
            return replace(found, unread="its bucket could not be reached")
        raise
    weights = _describe(found, settings, reader.names, scratch, as_adapter)
    return replace(found, weight_bytes=sum(reader.objects[name].size for name in weights))


def _describe(found: Preview, settings: Settings, names: Collection[str], scratch: Path, as_adapter: bool) -> list[str]:
    """Fill in what the small files in `scratch` tell. Returns the names of a whole model's weights."""
    name = found.name
    found.chat_template, found.sampling_defaults = _template(scratch), read_sampling_defaults(scratch)
    if as_adapter or is_adapter(names):
        check_files(names, name)
        with _noting_a_merge(found, scratch, as_adapter):
            found.adapter = read_config(name, scratch)
        return []
    found.quantised_from = quantised_from(scratch)
    weights = weight_files(names, scratch, name, settings.allow_pickle)
    if missing := [file for file in ("config.json", *weights) if file not in names]:
        raise SetupError(f"{name} lacks {', '.join(missing[:3])}. Choose another revision or checkpoint.")
    quantization, legacy = read_quantization(scratch)
    kind = quantization.get("quant_method", "plain")
    found.checkpoint = Checkpoint(scratch, [], read_json(scratch / "config.json"), kind, quantization, legacy)
    _check_runnable(found.checkpoint, settings)
    return weights


def _check_runnable(checkpoint: Checkpoint, settings: Settings) -> None:
    # The check of bitsandbytes asks for a plugin, which only the deployment needs.
    if checkpoint.format not in ("plain", "bitsandbytes"):
        check_runnable(checkpoint.folder, settings, "gpu")


def _template(folder: Path) -> str:
    with suppress(ValueError, TypeError, LookupError):  # A broken template is reported when the engine starts.
        return "\n".join(read_chat_templates(folder).values())
    return ""
