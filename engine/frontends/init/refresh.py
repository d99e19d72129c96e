"""`spout init DIR --refresh`: copy local weights or a template again, to where the project's predict.py has them."""

import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...request.errors import SetupError
from ...request.types import Json
from ...settings import Settings
from ...weights.adapters import read_peft_config
from ...weights.merge import check_alone
from ...weights.preview import Preview, preview_other
from ..cog.inputs import CHECKPOINT_DEFAULTS
from .advice import listed
from .deployment import read_template
from .existing import project_settings, read_deployment
from .folder import Folder
from .own_files import read_text
from .project import DOCKERFILES, MANIFEST
from .start_time import RUNPOD_VARIABLE, estimate_start

_SOURCES = ("model", "base_model", "speculation", "loras", "template")
# These decide which of a model's files are loaded, and so which are copied.
_READING = ("trust_remote_code", "allow_pickle")
# Where a project has a start's time limit, and how many seconds each unit of it is.
_TIME_LIMITS = {
    "README.md": (r"--setup-timeout (\d+)", 1),
    **dict.fromkeys(DOCKERFILES, (rf"{RUNPOD_VARIABLE}=(\d+)", 1)),
    MANIFEST: (r"(?s)startupProbe:.*?failureThreshold: (\d+)", 10),
}


@dataclass
class Copy:
    setting: str
    label: str
    source: Path
    place: str
    """The path of the project's copy, as SETTINGS in predict.py gives it."""


def refresh_project(flags: Json, folder: Folder) -> tuple[list[Copy], list[str]]:
    """`flags` name the new files as they would for `init`. Returns what was copied, and warnings."""
    if not flags or flags.keys() - set(_SOURCES):
        raise SetupError(
            "--refresh needs the files to copy, as in --model ./runs/final, and also takes --loras, --base-model, "
            "--speculation and --template. To change another setting, edit predict.py."
        )
    project = project_settings(folder.path / "predict.py")
    settings = Settings(**flags, **{name: project.get(name) for name in _READING})
    copies, warnings = _plan(flags, settings, project, folder), []
    for copy in copies:
        if copy.setting == "template":
            read_template(str(copy.source))
            files = [copy.source]
        else:
            with tempfile.TemporaryDirectory(prefix="spout-") as scratch:
                found = preview_other(settings, str(copy.source), Path(scratch), as_adapter=copy.setting == "loras")
            _check_kind(copy, found, project)
            warnings += _base_changes(copy, found, folder) + _default_changes(copy, found, project)
            files = found.local_files
        folder.replace(copy.place, copy.source, files)
    folder.write()
    return copies, warnings + _outgrown_limits(folder)


def _outgrown_limits(folder: Folder) -> list[str]:
    """Warn if the new weights would take longer to start than the project's files allow."""
    limits = {}
    for name, (pattern, unit) in _TIME_LIMITS.items():
        with suppress(OSError, SetupError):
            if match := re.search(pattern, read_text(folder.path / name)):
                limits[name] = unit * int(match[1])
    with suppress(SetupError):  # A bad setting in predict.py is no reason to fail once the files are copied.
        start = estimate_start(read_deployment(folder))
        if not start.is_guess and (short := [name for name, seconds in limits.items() if seconds < start.seconds]):
            return [f"{start} Raise the limit in {', '.join(short)} to {start.allowed} s."]
    return []


def _plan(flags: Json, settings: Settings, project: Json, folder: Folder) -> list[Copy]:
    named = [(name, f"--{name.replace('_', '-')}", flags[name], project.get(name)) for name in flags if name != "loras"]
    if "loras" in flags:
        places = project["loras"] if isinstance(project.get("loras"), dict) else {}
        named += [("loras", f"--loras {name}", source, places.get(name)) for name, source in settings.loras.items()]
    copies: list[Copy] = []
    for setting, label, source, value in named:
        under = "templates" if setting == "template" else "weights"
        place = None
        if isinstance(value, str) and (value.startswith("./") or (folder.path / value).exists()):
            place = folder.relative(folder.path / value)
        if not place or not place.startswith(f"./{under}/"):
            has = f"names {value}" if value else "has no plain entry for it"
            raise SetupError(
                f"{label}: SETTINGS in predict.py {has}, so the project has no copy in {under}/ to refresh."
            )
        path = Path(source).expanduser().absolute()
        if not source or not path.exists():
            raise SetupError(f"{label}: there is no {source} on this machine. Name the new files.")
        if path.resolve() == folder.path / place:
            raise SetupError(f"{label}: {source} is the project's own copy. Name the new files.")
        for other in copies:
            if other.place == place and other.source.resolve() != path.resolve():
                raise SetupError(f"{other.label} and {label} share {place} in predict.py. Give each its own folder.")
        copies.append(Copy(setting, label, path, place))
    return copies


def _check_kind(copy: Copy, found: Preview, project: Json) -> None:
    """Refuse what the project's other settings could not start with."""
    if copy.source.is_file() != copy.place.endswith(".gguf"):
        raise SetupError(f"{copy.label}: a GGUF file and a folder can't replace each other. Edit predict.py first.")
    if found.adapter and copy.setting in ("base_model", "speculation"):
        raise SetupError(f"{copy.label}: {found.name} is an adapter, and this needs a whole model.")
    if copy.setting != "model":
        return
    if found.checkpoint and project.get("base_model") and not (project.get("loras") or project.get("lora_sources")):
        raise SetupError(f"{found.name} is a whole model. First remove base_model from SETTINGS in predict.py.")
    if found.merge_reason:
        check_alone(found.name, found.merge_reason, bool(project.get("loras") or project.get("lora_sources")))
    if found.adapter and not project.get("base_model"):
        base = found.adapter.base_model_name_or_path
        if not base or base.startswith(("/", ".", "~")) or Path(base).exists():
            raise SetupError(
                f"{found.name} names {base or 'nothing'} as its base, which the image won't have. "
                "First add base_model to SETTINGS in predict.py."
            )


def _default_changes(copy: Copy, found: Preview, project: Json) -> list[str]:
    """The new checkpoint's defaults apply by themselves, but Replicate's form sends those that predict.py shows."""
    now = found.sampling_defaults
    if copy.setting != "model" or now == project.get(CHECKPOINT_DEFAULTS, {}) or (found.adapter and not now):
        return []
    return [
        f"{found.name} has other sampling defaults: {listed(now) or 'none'}. For Replicate's form to show them, "
        f"put them in the inputs of predict.py, and in {CHECKPOINT_DEFAULTS} in its SETTINGS."
    ]


def _base_changes(copy: Copy, found: Preview, folder: Folder) -> list[str]:
    """Warn if an adapter names another base model. It isn't refused, as the same weights can have a new name."""
    with suppress(SetupError, OSError):  # A clone has no weights/.
        was = read_peft_config(copy.place, folder.path / copy.place).base_model_name_or_path
        if found.adapter and (now := found.adapter.base_model_name_or_path) != was:
            return [f"{found.name} was trained on {now}, and the copy that it replaces on {was}. Check the base."]
    return []
