"""What a model or an adapter is, from its small files alone. No weights are downloaded."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import SetupError
from ..limits import Json
from ..settings import Settings
from .adapters import (
    CONFIG,
    WEIGHTS,
    AdapterConfig,
    check_files,
    is_adapter,
    read_adapter,
    read_chat_templates,
    read_config,
)
from .fetch import SMALL_FILES, UNUSED_FILES, cached_folder, configure_hub, settings_for
from .formats import INDEXES, Checkpoint, check_runnable, inspect, read_json, read_quantization, weight_files

_DESCRIPTIVE = (
    *(CONFIG, "config.json", "quantize_config.json", "quant_config.json", *INDEXES.values()),
    *("tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
)
_TIMEOUT_SECONDS = 30


@dataclass
class Preview:
    name: str
    checkpoint: Checkpoint | None = None
    """Its config and format. A Hub model's files are not on this machine."""
    adapter: AdapterConfig | None = None
    weight_bytes: int = 0
    chat_template: str = ""
    local_files: list[Path] = field(default_factory=list)
    """For a folder or file on this machine, what a start reads of it."""
    restriction: str | None = None
    """Where a download needs a token, the reason: gated or private."""
    unread: str | None = None
    """Why nothing more is known."""

    @property
    def config(self) -> Json:
        return self.checkpoint.config if self.checkpoint else {}


def preview(settings: Settings, scratch: Path, as_adapter: bool = False) -> Preview:
    """Raise `SetupError` for what no GPU could run. The Hub's files go into the new folder `scratch`."""
    name = settings.model_name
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
        return Preview(name, adapter=read_adapter(name, path).config, chat_template=_template(path))
    checkpoint = inspect(path, settings.allow_pickle)
    _check_runnable(checkpoint, settings)
    return Preview(name, checkpoint, weight_bytes=checkpoint.weight_bytes, chat_template=_template(path))


def _needed_files(path: Path, found: Preview, with_code: bool) -> list[Path]:
    """A trainer's folder also holds its optimiser's state, its logs and older checkpoints."""
    weights = found.checkpoint.files if found.checkpoint else [path / WEIGHTS]
    if path.is_file():
        return weights
    endings = (*SMALL_FILES, ".py") if with_code else SMALL_FILES
    small = [
        file
        for file in sorted(path.iterdir())
        if file.is_file()
        and (file.name.endswith(endings) or file.name.startswith(("LICENSE", "NOTICE")))
        and not file.name.endswith(UNUSED_FILES)
        and not file.name.startswith(".")
    ]
    return [*small, *sorted(path.glob("additional_chat_templates/*.jinja")), *weights]


def _from_hub(settings: Settings, scratch: Path, as_adapter: bool) -> Preview:
    configure_hub()
    from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.utils import disable_progress_bars

    name, revision = settings.model_name, settings.model_revision
    found = Preview(name)
    try:
        info = HfApi().model_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
        found.restriction = "gated" if info.gated else "private" if info.private else None
        sizes = {file.rfilename: file.size for file in info.siblings or []}
        scratch.mkdir(parents=True)
        # Not into the cache: a newer commit's config would hide a whole copy of an older one.
        with disable_progress_bars():
            for file in sizes.keys() & _DESCRIPTIVE:
                hf_hub_download(name, file, revision=revision, local_dir=scratch)
        found.chat_template = _template(scratch)
        if as_adapter or is_adapter(sizes):
            check_files(sizes, name)
            found.adapter = read_config(name, scratch)
            return found
        weights = weight_files(sizes, scratch, name, settings.allow_pickle)
        if missing := [file for file in ("config.json", *weights) if file not in sizes]:
            raise SetupError(f"{name} lacks {', '.join(missing[:3])}. Choose another revision or checkpoint.")
        for file in weights:  # Some mirrors list no sizes.
            found.weight_bytes += (
                sizes[file] or get_hf_file_metadata(hf_hub_url(name, file, revision=revision)).size or 0
            )
    except errors.GatedRepoError:
        found.restriction, found.unread = "gated", "this machine has no HF_TOKEN that has accepted its terms"
    except errors.RevisionNotFoundError:
        raise SetupError(f"{name} has no revision {revision}. Check --revision, or what follows @.") from None
    except errors.OfflineModeIsEnabled:
        found.unread = "HF_HUB_OFFLINE is set"
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        if (status := getattr(getattr(error, "response", None), "status_code", 404)) in (401, 403, 404):
            raise SetupError(
                f"{name} is neither a folder nor a model that the Hub offers. Check the spelling; "
                "if it is private, set HF_TOKEN."
            ) from None
        found.unread = f"the Hub answered {status}"
    except SetupError:
        raise
    except Exception as error:  # Only the type is shown: the message can hold a signed URL or the token's header.
        found.unread = f"the Hub could not be reached ({type(error).__name__})"
    if found.unread:
        cached = cached_folder(settings)
        return replace(_from_folder(settings, cached, as_adapter), restriction=found.restriction) if cached else found
    quantization, legacy = read_quantization(scratch)
    kind = quantization.get("quant_method", "plain")
    found.checkpoint = Checkpoint(scratch, [], read_json(scratch / "config.json"), kind, quantization, legacy)
    _check_runnable(found.checkpoint, settings)
    return found


def _check_runnable(checkpoint: Checkpoint, settings: Settings) -> None:
    if checkpoint.format != "bitsandbytes":  # That check asks for a plugin, which only the deployment needs.
        check_runnable(checkpoint.folder, settings, "gpu")


def _template(folder: Path) -> str:
    with suppress(ValueError, TypeError, LookupError):  # A start says what is wrong with it.
        return "\n".join(read_chat_templates(folder).values())
    return ""
