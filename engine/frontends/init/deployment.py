"""The settings as a project holds them: with no secret, and with no path that its image lacks."""

import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from ...request.errors import SetupError
from ...request.types import Json
from ...settings import Settings
from ...weights.adapters import AdapterError
from ...weights.base_name import usable_base
from ...weights.fetch import check_draft
from ...weights.lineage import base_names, check_lineage
from ...weights.merge import check_alone, check_base
from ...weights.preview import Preview, preview, preview_other
from ...weights.shape import text_config
from ...weights.sizing import Footprint
from ..cog.package import TEMPLATES
from .folder import Folder

_BUNDLED_TEMPLATES = {path.stem: path for path in TEMPLATES.glob("*.jinja")}
_FOR_A_SERVER = ("cors_origins", "public_hosts")
_LEFT_OUT = {
    "api_key": "it is a secret, and a Cog image can't check a key",
    **dict.fromkeys(_FOR_A_SERVER, "it is for `spout serve` and `spout cog`, and not for a Cog image"),
    "node_rank": "it differs on each node. Set SPOUT_NODE_RANK there",
    "url": "it is for `spout run` and `spout chat`",
    "cache_dir": "it is outside the project. Name a folder inside it, or set SPOUT_CACHE_DIR where the model runs",
}
_LEFT_OUT_OF_A_SERVER = {name: reason for name, reason in _LEFT_OUT.items() if name not in _FOR_A_SERVER} | {
    "api_key": "it is a secret. README.md shows how to give it to the server"
}
_BUCKET_SECRETS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "GOOGLE_SERVICE_ACCOUNT_KEY", "GOOGLE_BEARER_TOKEN")
# A shorter secret could occur in a setting by chance, and `init` would refuse a harmless value.
_SHORTEST_SECRET = 8


@dataclass
class Deployment:
    settings: Settings
    values: Json
    """The settings to write, without the defaults for requests."""
    model: Preview
    """The checkpoint that vLLM loads: the base, where the model is an adapter."""
    sources: list[Preview]
    """The model, and every adapter or other model that goes with it."""
    chat_template: str
    checkpoint_defaults: Json
    warnings: list[str] = field(default_factory=list)

    @property
    def merges(self) -> bool:
        """Whether a first start merges an adapter into the model."""
        return any(source.merge_reason for source in self.sources)

    @cached_property
    def footprint(self) -> Footprint | None:
        """`None` if the model's dimensions are unknown."""
        model, settings = self.model, self.settings
        if not (model.checkpoint and (text := text_config(model.config, settings.engine_args.get("hf_overrides")))):
            return None
        return Footprint(model.checkpoint, text, model.weight_bytes, settings, self._draft_footprint())

    def _draft_footprint(self) -> Footprint | None:
        for source in self.sources:  # Adapters have no checkpoint, so a second checkpoint is the draft model's.
            if source.checkpoint and source is not self.model and (text := text_config(source.config)):
                settings = self.settings.model_copy(update={"quantization": None})  # It isn't for the draft model.
                return Footprint(source.checkpoint, text, source.weight_bytes, settings)
        return None


def plan_deployment(flags: Json, folder: Folder, serve: bool = False) -> Deployment:
    """Read the models, and tell `folder` which of this machine's files it needs."""
    settings = Settings(**flags)
    if not (settings.model or settings.engine_args.get("model")):
        raise SetupError("Name the project's model with --model: a Hub id like owner/name, or a folder.")
    given = settings.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude={"defaults"})
    values: Json = {"model": None} | given | {"model": settings.model_name}  # SETTINGS lists the model first.
    warnings = _leave_out(values, flags, folder, _LEFT_OUT_OF_A_SERVER if serve else _LEFT_OUT)
    if variables := list(filter(os.environ.get, (f"SPOUT_{name.upper()}" for name in [*values, *settings.defaults]))):
        warnings.append(f"These variables are set, and count where no flag was given: {', '.join(variables)}.")
    _refuse_secrets(values | settings.defaults, settings)
    _check_default_lora(settings)

    with tempfile.TemporaryDirectory(prefix="spout-") as root:
        scratch = (Path(root, str(number)) for number in count())
        named = {"model": preview(settings, next(scratch))}
        if base := _base(settings, named["model"], scratch):
            named["base_model"] = base
        if settings.draft_model:
            named["speculation"] = _draft(settings, base or named["model"], next(scratch))
        loras = {
            name: preview_other(settings, source, next(scratch), as_adapter=True)
            for name, source in settings.loras.items()
        }
    model = base or named["model"]
    names = base_names(settings, model.name, model.quantised_from)
    check_lineage(settings, names, {key: one.adapter for key, one in loras.items() if one.adapter})
    warnings += _check_merge(settings, named["model"], model)
    sources = [*named.values(), *loras.values()]
    folder.keep(Path(source.name) for source in sources if source.local_files)

    def include(source: Preview) -> str:
        return folder.include(Path(source.name).expanduser(), source.local_files, "weights")

    values |= {name: include(source) for name, source in named.items() if source.local_files}
    if not base and settings.base_model == settings.model_name:
        values["base_model"] = values["model"]
    if loras:
        values["loras"] |= {name: include(source) for name, source in loras.items() if source.local_files}
    template = named["model"].chat_template or model.chat_template
    if settings.template:
        values["template"], template = _template(settings.template, folder)
    defaults = named["model"].sampling_defaults or model.sampling_defaults
    return Deployment(settings, values, model, sources, template, defaults, warnings)


def _leave_out(values: Json, flags: Json, folder: Folder, reasons: dict[str, str]) -> list[str]:
    inside = folder.relative(Path(values["cache_dir"])) if "cache_dir" in values else None
    dropped = [name for name in reasons if values.pop(name, None) and name in flags]
    warnings = [
        f"--{name.replace('_', '-')} is not written into the project, as {reasons[name]}."
        for name in dropped
        if not (inside and name == "cache_dir")
    ]
    if inside:
        values["cache_dir"] = inside
    arguments = values.pop("engine_args", {})
    if isinstance(arguments.get("hf_token"), str):
        warnings.append("hf_token in --engine-args is not written into the project, as it is a secret.")
    if arguments := {name: value for name, value in arguments.items() if name not in ("model", "hf_token")}:
        values["engine_args"] = _portable(arguments, folder)
    return warnings


def _portable(value: Any, folder: Folder) -> Any:
    """Make paths relative to the project. Spout can't tell which files a vLLM argument needs, so it copies none."""
    if isinstance(value, dict):
        return {name: _portable(item, folder) for name, item in value.items()}
    if isinstance(value, list):
        return [_portable(item, folder) for item in value]
    if not (isinstance(value, str) and "/" in value and os.path.exists(os.path.expanduser(value))):
        return value
    if inside := folder.relative(Path(value)):
        return inside
    raise SetupError(f"--engine-args names {value}, which the image won't have. Move it into {folder.path} first.")


def _refuse_secrets(values: Json, settings: Settings) -> None:
    from huggingface_hub import get_token

    secrets = {"HF_TOKEN": get_token(), "SPOUT_API_KEY": settings.api_key and settings.api_key.get_secret_value()}
    secrets |= {name: os.environ.get(name) for name in _BUCKET_SECRETS}
    for variable, secret in secrets.items():
        for name, value in values.items():
            if secret and len(secret) >= _SHORTEST_SECRET and json.dumps(secret)[1:-1] in json.dumps(value):
                raise SetupError(f"--{name.replace('_', '-')} holds your {variable}, which must not go into a file.")


def _check_default_lora(settings: Settings) -> None:
    if clash := settings.loras.keys() & {settings.model_name, settings.public_name}:
        raise SetupError(f"--loras: the adapter {min(clash)} has the model's own name. Give it another.")
    name = settings.defaults.get("lora")
    if not name or name in (*settings.loras, settings.model_name):
        return
    if not any(fnmatchcase(name.lower(), pattern.lower()) for pattern in settings.lora_sources):
        raise SetupError(f"--lora: {name} is neither a name in --loras nor a Hub id that --lora-sources allows.")


def _base(settings: Settings, model: Preview, scratch: Iterator[Path]) -> Preview | None:
    if model.checkpoint and (settings.loras or settings.lora_sources):
        return None
    if model.checkpoint and settings.base_model:
        raise SetupError(f"--base-model is given, but {model.name} is not an adapter. Leave it out.")
    if settings.base_model:
        base = preview_other(settings, settings.base_model, next(scratch))
    elif not model.adapter:
        return None
    elif not (name := model.adapter.base_model_name_or_path):
        raise AdapterError(model.name, "doesn't name its base. Give --base-model")
    else:
        try:
            name, revision = usable_base(name, model.adapter.revision)
            base = preview_other(settings, name, next(scratch), revision)
        except SetupError as error:
            raise SetupError(f"The base of {model.name} can't be used; --base-model names another. {error}") from None
    if base.adapter:
        raise SetupError(f"The base {base.name} is itself an adapter. Name a whole model with --base-model.")
    return base


def _check_merge(settings: Settings, adapter: Preview, base: Preview) -> list[str]:
    if not (adapter.adapter and adapter.merge_reason):
        return []
    check_alone(adapter.name, adapter.merge_reason, bool(settings.loras or settings.lora_sources))
    check_base(adapter.name, adapter.adapter, base.name, base.checkpoint.format if base.checkpoint else "plain")
    return [
        f"{adapter.name} {adapter.merge_reason}. So it is merged into its base at the first start, which takes time "
        "and a second copy on disk. Bake the weights into the image, as its README.md shows, to merge only once."
    ]


def _draft(settings: Settings, model: Preview, scratch: Path) -> Preview:
    try:
        draft = preview_other(settings, str(settings.draft_model), scratch)
    except SetupError as error:
        raise SetupError(f"--speculation should be auto, ngram, off or a draft model. {error}") from None
    if not draft.checkpoint:
        raise SetupError(f"--speculation: {draft.name} is an adapter, and a draft is a whole model.")
    if model.checkpoint:
        check_draft(draft.checkpoint, model.checkpoint)
    return draft


def _template(name: str, folder: Folder) -> tuple[str, str]:
    """The project's name for a chat template, and its text."""
    path = Path(name).expanduser()
    text = read_template(name)
    return name if name in _BUNDLED_TEMPLATES else folder.include(path, [path], "templates"), text


def read_template(name: str) -> str:
    try:
        return _BUNDLED_TEMPLATES.get(name, Path(name).expanduser()).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        known = ", ".join(sorted(_BUNDLED_TEMPLATES))
        raise SetupError(f"--template: {name} is neither one of {known} nor a UTF-8 file ({error})") from None
