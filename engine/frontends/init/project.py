"""The text of a project's files, from the templates in files/."""

import json
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...request.bucket_url import as_prefix
from ...request.defaults import merge_defaults
from ...request.types import Json
from ..cog.inputs import CHECKPOINT_DEFAULTS, INPUTS
from ..cog.package import GPU_REQUIREMENTS
from .advice import Advice
from .deployment import Deployment
from .folder import IGNORED
from .inputs import USUAL, parameter, write_inputs
from .kubernetes import Manifest, plan_manifest
from .literals import python_literal
from .release import PLUGINS, parse_pins, plugin_requirement
from .requirements import VENDOR, pinned_requirements
from .start_time import REPLICATE_LIMIT, RUNPOD_LIMIT, StartTime, estimate_start

COG_FILES = ("predict.py", "cog.yaml", "README.md", "requirements.txt", ".dockerignore", ".gitignore")
RUNPOD_FILES = ("handler.py", "Dockerfile")
MANIFEST = "kubernetes.yaml"
SERVE_FILES = ("serve.py", "Dockerfile.serve", MANIFEST)
DOCKERFILES = ("Dockerfile", "Dockerfile.serve")

_THINKING_INPUTS = ("thinking", "max_thinking_tokens", "include_reasoning")
_THINKS = re.compile(r"think|<\|channel\|>analysis|<\|inner_prefix\|>", re.IGNORECASE)
_VISION_KEYS = {"vision_config", "image_token_id", "image_token_index", "img_processor", "mm_vision_tower"}
# Without these settings, `spout fetch` would download other files than the project loads.
_FETCH_SETTINGS = ("model", "revision", "base_model", "speculation", "loras", "trust_remote_code", "allow_pickle")

_LIMITS = {"replicate": REPLICATE_LIMIT, "runpod": RUNPOD_LIMIT}

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "files"),
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
)


def render(name: str, /, **variables: Any) -> str:
    return _TEMPLATES.get_template(f"{name.lstrip('.')}.jinja").render(pins=_pins(), **variables)


def _pins() -> dict[str, str]:
    return parse_pins(GPU_REQUIREMENTS.read_text())


def optional_files(runpod: bool, serve: bool) -> list[str]:
    return [*RUNPOD_FILES * runpod, *SERVE_FILES * serve]


class Hosting:
    """What a project's files say of the platforms: the time that a start gets, and a replica's size."""

    def __init__(self, title: str, deployment: Deployment) -> None:
        self.name = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-") or "model"
        self.start: StartTime = estimate_start(deployment)
        self.manifest: Manifest = plan_manifest(self.name, deployment, self.start)
        self._concurrency = deployment.settings.max_concurrency

    def render(self, names: Iterable[str], /, **variables: Any) -> dict[str, str]:
        variables |= {"name": self.name, "start": self.start, "manifest": self.manifest}
        variables |= {"concurrency": self._concurrency, "limits": _LIMITS}
        # The limit is no part of a Dockerfile's template, so an upgrade takes it for the owner's and keeps it.
        limit = render("init_timeout", **variables)
        return {name: render(name, **variables) + limit * (name in DOCKERFILES) for name in names}


def project_files(
    hosting: Hosting, deployment: Deployment, advice: Advice, wheel: str, runpod: bool, serve: bool
) -> dict[str, str]:
    settings, unusable = deployment.settings, _unusable_inputs(deployment)
    wanted = [name for name in (*USUAL, "images", "thinking", "lora") if name not in unusable]
    wanted += ["prediction"] * (settings.speculation == "auto")
    defaults = merge_defaults(settings.defaults, checkpoint=deployment.checkpoint_defaults)
    inputs = write_inputs(wanted, defaults)
    if deployment.checkpoint_defaults:
        inputs.settings[CHECKPOINT_DEFAULTS] = deployment.checkpoint_defaults
    # Nothing is known of a model that couldn't be read, so its README lists every input.
    left_out = {*wanted, *defaults, *(unusable if deployment.model.checkpoint else ())}
    variables = {
        "model": deployment.values["model"],
        "settings": python_literal(deployment.values | inputs.settings),
        "inputs": inputs,
        "checkpoint_defaults": deployment.checkpoint_defaults,
        "other_inputs": [parameter(name) for name in INPUTS if name not in left_out],
        "advice": advice,
        "fetch": _fetch_command(deployment.values),
        "cache_dir": deployment.values.get("cache_dir"),
        "downloads": any(not source.local_files for source in deployment.sources),
        "bucket": any(as_prefix(source.name) for source in deployment.sources),
        "restricted": any(source.restriction for source in deployment.sources),
        "local": any(source.local_files for source in deployment.sources),
        "plugin": _plugin(deployment),
        "requirements": pinned_requirements(wheel, _pins()),
        "wheel": f"{VENDOR}/{wheel}",
        "ignored": IGNORED,
        "runpod": runpod,
        "serve": serve,
    }
    return hosting.render([*COG_FILES, *optional_files(runpod, serve)], **variables)


def _unusable_inputs(deployment: Deployment) -> set[str]:
    settings, unusable = deployment.settings, set[str]()
    if not deployment.model.config.keys() & _VISION_KEYS:
        unusable.add("images")
    parser = settings.reasoning_parser
    if parser == "none" or not (parser or _THINKS.search(deployment.chat_template + deployment.model.chat_template)):
        unusable.update(_THINKING_INPUTS)
    if not (settings.loras or settings.lora_sources):
        unusable.add("lora")
    return unusable


def _plugin(deployment: Deployment) -> str | None:
    checkpoint = deployment.model.checkpoint
    name = PLUGINS.get(checkpoint.format if checkpoint else "") or PLUGINS.get(deployment.settings.quantization or "")
    return name and plugin_requirement(name, _pins()["vllm"])


def _fetch_command(values: Json) -> str:
    words = ["spout", "fetch"]
    for name in _FETCH_SETTINGS:
        if value := values.get(name):
            words.append(f"--{name.replace('_', '-')}")
            words += [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
    return shlex.join([*words, "--cache-dir", values.get("cache_dir", "models")])
