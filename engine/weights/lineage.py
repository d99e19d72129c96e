"""Whether an adapter was trained on the model that it is to run on. Shapes can't tell fine-tunes apart."""

import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..request.bucket_url import as_prefix, is_url, printable
from ..request.errors import SetupError
from ..request.types import Json
from ..settings import Settings
from .adapters import AdapterError, PeftConfig
from .cache import cached_folder
from .derived import RECORD
from .formats import Checkpoint, inspect, read_json
from .tensors import Tensor, read_headers

_SNAPSHOT = re.compile(r"(?:.*/)?models--[^/]+?--([^/]+)/snapshots/[^/]+/?")
# Words in a name that tell who copied or quantised a model, and not which model it is.
_COPY_WORDS = re.compile(
    r"meta|hf|unsloth|awq|gptq|bnb|exl2|quanti[sz]ed|dynamic|(int|fp|bf|nvfp)\d+|\d+bits?|w\d+a\d+"
)
_SAMPLE_VALUES = 1024


def base_names(settings: Settings, base: str, source: str | None = None) -> list[str]:
    """The names by which an adapter may know the base. Beside a whole model, `SPOUT_BASE_MODEL` adds one."""
    folder = os.path.expanduser(base)
    resolved = os.path.realpath(folder) if os.path.exists(folder) else None
    return [name for name in (base, resolved, settings.base_model, source) if name]


def quantised_from(folder: Path) -> str | None:
    """The model that `spout quantize` made this folder of. With an adapter merged in, it is no copy of any model."""
    record = read_json(folder / RECORD) if folder.is_dir() else {}
    is_copy = record.get("format_version") == 1 and record.get("merged_adapter") is False
    return record["source"] if is_copy and isinstance(record.get("source"), str) else None


def names_match(trained_on: str, names: list[str]) -> bool:
    """It reads no files, so a caller's adapter can be checked with it."""
    return any(_same_name(trained_on, name) for name in names)


def _same_name(one: str, other: str) -> bool:
    if (ours := as_prefix(one)) and (theirs := as_prefix(other)):  # Many runs end in /final or /checkpoint-500.
        same_bucket = (ours.scheme, ours.bucket) == (theirs.scheme, theirs.bucket)
        return same_bucket and (_words(ours.path) or ours) == (_words(theirs.path) or theirs)
    return _model_words(one) == _model_words(other)


def check_lineage(
    settings: Settings, names: list[str], adapters: Mapping[str, PeftConfig], checkpoint: Checkpoint | None = None
) -> None:
    """Refuse an adapter of the deployment's that names another base. Without a `checkpoint`, only `names` count."""
    base = names[0]
    if settings.base_model and _is_chosen(base, settings.base_model):
        return
    for name, config in adapters.items():
        if (trained_on := config.base_model_name_or_path) in (None, "", *names):
            continue
        same = names_match(str(trained_on), names)
        if checkpoint and (
            folder := _copy_on_disk(settings, str(trained_on), look_in_cache=not same or is_url(str(trained_on)))
        ):
            with suppress(SetupError, OSError):  # The folder holds no model that can be read.
                verdict = _same_weights(inspect(folder), checkpoint)
                same = same if verdict is None else verdict
        if not same:
            raise AdapterError(
                name,
                f"was trained on {printable(str(trained_on))}, but would run on {base}. Serve the model that it was "
                f"trained on, or set SPOUT_BASE_MODEL={shlex.quote(base)} to run it on this one on purpose",
            )


def _is_chosen(base: str, chosen: str) -> bool:
    if prefix := as_prefix(chosen):
        return prefix == as_prefix(base)
    return base in (chosen, chosen.partition("@")[0])


def _model_words(name: str) -> list[str]:
    """The words that identify the model, in a Hub id, a folder's name, or the path of a snapshot in a Hub cache."""
    snapshot = _SNAPSHOT.fullmatch(name)
    last = snapshot[1] if snapshot else name.rstrip("/").rpartition("/")[2].partition("@")[0]
    return _words(last) or [name]


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[^-_./]+", name.lower()) if not _COPY_WORDS.fullmatch(word)]


def _copy_on_disk(settings: Settings, name: str, look_in_cache: bool) -> Path | None:
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder)
    if not look_in_cache:
        return None
    update: Json = {"model": name, "revision": None, "engine_args": {}, "cache_dir": settings.hub_cache}
    return cached_folder(settings.model_copy(update=update))


def _same_weights(one: Checkpoint, other: Checkpoint) -> bool | None:
    """None if nothing differs but not every matrix can be compared, as with a quantised copy."""
    ours, theirs = _matrices(one), _matrices(other)
    for name in ours.keys() & theirs.keys():
        if not ours[name].matches(theirs[name], _SAMPLE_VALUES):
            return False
    # A tied head may or may not be saved.
    return True if ours and ours.keys() ^ theirs.keys() <= {"lm_head.weight"} else None


def _matrices(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """AWQ rescales the norms, so only matrices are compared."""
    return {name: one for name, one in read_headers(checkpoint.files).items() if one.is_float and len(one.shape) == 2}
