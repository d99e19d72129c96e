"""How long a project's first start takes, and the platforms' limits on that."""

import math
from dataclasses import dataclass

from ...request.types import Json
from ...weights.cache import cached_folder
from ...weights.fetcher import settings_for
from ...weights.preview import Preview
from ...weights.shape import language_config, positive
from .deployment import Deployment

# In seconds. RunPod's is a default, which RUNPOD_VARIABLE raises. No setting raises Replicate's.
RUNPOD_LIMIT, REPLICATE_LIMIT = 420, 600
RUNPOD_VARIABLE = "RUNPOD_INIT_TIMEOUT"

# These are reasoned and not measured. docs/ship.md lists them.
DOWNLOAD_RATE, _READ_RATE, _REWRITE_RATE = 100e6, 500e6, 100e6  # Bytes a second.
_IMPORT_SECONDS = 60
_GRAPH_SECONDS, _COMPILE_SECONDS, _COMPILE_SECONDS_PER_LAYER = 30, 30, 2
_MARGIN = 2
_ASSUMED_BYTES, _ASSUMED_LAYERS = 16 * 10**9, 32


@dataclass(frozen=True)
class StartTime:
    phases: dict[str, int]
    """The seconds of each piece of work that this project's first start has."""
    is_guess: bool
    """Whether a model's size is unknown, and was assumed."""
    cache_bytes: int
    """What that start writes into its cache as weights."""

    @property
    def seconds(self) -> int:
        return sum(self.phases.values())

    @property
    def allowed(self) -> int:
        """The time limit to set, in seconds. It is never below RunPod's default, which it replaces."""
        return max(RUNPOD_LIMIT, 60 * math.ceil(_MARGIN * self.seconds / 60))

    def __str__(self) -> str:
        guess = f" That assumes {_ASSUMED_BYTES / 1e9:.0f} GB of weights, as their size is unknown." * self.is_guess
        phases = ", ".join(f"{name} {seconds}" for name, seconds in self.phases.items())
        return f"A first start takes an estimated {self.seconds} s ({phases}).{guess}"

    def replicate_warnings(self) -> list[str]:
        if self.seconds <= REPLICATE_LIMIT:
            return []
        baked = self.seconds - sum(self.phases.get(name, 0) for name in ("download", "merge", "conversion"))
        remedies = [f"bake the weights in with `spout fetch`, which leaves about {baked} s"] * (baked < self.seconds)
        if baked > REPLICATE_LIMIT:
            remedies.append("use a quantised checkpoint, or ask Replicate for more time")
        return [
            f"A first start takes an estimated {self.seconds} s. Replicate ends a set-up after {REPLICATE_LIMIT} s, "
            f"and no setting raises that. To run there, {', and '.join(remedies)}."
        ]

    def runpod_warnings(self) -> list[str]:
        if self.allowed <= RUNPOD_LIMIT:
            return []
        return [
            f"RunPod gives a start up after {RUNPOD_LIMIT} s. The image has {RUNPOD_VARIABLE}={self.allowed}. "
            "Set it in the endpoint's environment too, as RunPod may not look in the image."
        ]


def estimate_start(deployment: Deployment) -> StartTime:
    model, footprint = deployment.model, deployment.footprint
    # Adapters are too small to count. A source that couldn't be read counts only if it is the model.
    others = [source for source in deployment.sources if source.checkpoint and source is not model]
    sizes = [(model, model.weight_bytes or _ASSUMED_BYTES), *((source, source.weight_bytes) for source in others)]
    downloaded = sum(size for source, size in sizes if not _is_in_image(source, deployment))
    merged = sizes[0][1] if deployment.merges else 0
    converted = 0
    if model.checkpoint and model.checkpoint.format == "exl2":
        converted = footprint.weight_bytes if footprint else 4 * model.weight_bytes
    layers = positive(language_config(model.config).get("num_hidden_layers")) or _ASSUMED_LAYERS
    phases = {
        "imports": _IMPORT_SECONDS,
        "download": downloaded / DOWNLOAD_RATE,
        "merge": merged / _REWRITE_RATE,
        "conversion": converted / _REWRITE_RATE,
        "loading": max(converted, sum(size for _, size in sizes)) / _READ_RATE,
        "compiling": _compile_seconds(deployment.settings.engine_args, layers),
    }
    seconds = {name: math.ceil(value) for name, value in phases.items() if value}
    return StartTime(seconds, not model.weight_bytes, downloaded + merged + converted)


def _is_in_image(source: Preview, deployment: Deployment) -> bool:
    """Whether it is a local copy, or `spout fetch` has already put it into a cache in the project."""
    if source.local_files or "cache_dir" not in deployment.values:
        return bool(source.local_files)
    settings = deployment.settings
    return bool(cached_folder(settings if source.name == settings.model_name else settings_for(settings, source.name)))


def _compile_seconds(arguments: Json, layers: int) -> int:
    if arguments.get("enforce_eager"):
        return 0
    config = arguments.get("compilation_config")
    compiles = (config.get("mode") if isinstance(config, dict) else config) not in (0, "NONE")
    return _GRAPH_SECONDS + compiles * (_COMPILE_SECONDS + layers * _COMPILE_SECONDS_PER_LAYER)
