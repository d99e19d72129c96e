"""The names and numbers in a project's Kubernetes manifest. No text of the user's goes into it."""

import hashlib
import math
from dataclasses import dataclass

from ...weights.shape import positive
from ...weights.sizing import GIB, GPUS
from .deployment import Deployment
from .start_time import DOWNLOAD_RATE, StartTime

# A name may have 63 characters, and the manifest adds a suffix.
_LONGEST_NAME = 48
# The count of GPUs is for the first of these that holds the model.
_USUAL_GPUS = ("A100 or H100, 80 GB", "H200")
_MOST_GPUS, _WEIGHT_BYTES_PER_GPU = 8, 64 * GIB
_HOST_GIB_PER_GPU, _KERNELS_GIB = 8, 10
_IMAGE_BYTES = 30 * 10**9  # CUDA and vLLM, unpacked.
# Spout's usual 30 s would cut long answers in every update. A replica exits as soon as it is idle.
_SHUTDOWN_GRACE = 300


@dataclass(frozen=True)
class Manifest:
    name: str
    gpus: int
    cards: list[str]
    """The listed GPUs of which that many hold the model, from the smallest. Empty if none is known to."""
    memory_gib: int
    disk_gib: int
    shutdown_grace: int
    progress_deadline: int
    warnings: list[str]

    @property
    def card_mib(self) -> int:
        return int(GPUS[self.cards[0]].gib * 1024)

    def __str__(self) -> str:
        cards = f"at least {self.cards[0]}" if self.cards else "a guess, so check it"
        return f"Each replica asks for {self.gpus} x GPU ({cards}) and {self.memory_gib} GiB of memory."


def plan_manifest(name: str, deployment: Deployment, start: StartTime) -> Manifest:
    """`name` has only lower-case letters, digits and inner hyphens."""
    settings = deployment.settings
    gpus, cards = _gpus(deployment)
    offloaded = settings.engine_args.get("cpu_offload_gb")
    memory = gpus * (_HOST_GIB_PER_GPU + (offloaded if isinstance(offloaded, int | float) else 0))
    memory += deployment.merges * deployment.model.weight_bytes / GIB  # A merge holds the whole base.
    grace = math.ceil(settings.shutdown_grace) if "shutdown_grace" in settings.model_fields_set else _SHUTDOWN_GRACE
    # In an update, the old pod stops, and then the new one pulls its image and starts.
    pull = (_IMAGE_BYTES + sum(source.weight_bytes for source in deployment.sources)) / DOWNLOAD_RATE
    deadline = grace + 60 * math.ceil(pull / 60) + start.allowed
    disk = _KERNELS_GIB + math.ceil(start.cache_bytes / GIB)
    warnings = []
    if positive(settings.engine_args.get("nnodes")) > 1:
        warnings.append("kubernetes.yaml runs each replica in one pod, so with nnodes it would wait for other nodes.")
    return Manifest(_service_name(name), gpus, cards, math.ceil(memory), disk, grace, deadline, warnings)


def _service_name(name: str) -> str:
    """A Service's name must begin with a letter. A hash keeps two long names apart once they are cut."""
    name = name if name[0].isalpha() else f"model-{name}"
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 7].rstrip('-')}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def _gpus(deployment: Deployment) -> tuple[int, list[str]]:
    footprint, arguments = deployment.footprint, deployment.settings.engine_args
    needed = {gpu: fit.gpus for gpu in GPUS if footprint and (fit := footprint.fit(gpu))}
    tensor, stages, copies = (
        positive(arguments.get(f"{kind}_parallel_size")) for kind in ("tensor", "pipeline", "data")
    )
    if tensor or stages or copies:  # Any of these turns Spout's own choice off.
        parts = (tensor or 1) * (stages or 1)
    elif not (parts := next((needed[gpu] for gpu in _USUAL_GPUS if gpu in needed), 0)):
        by_size = max(1, deployment.model.weight_bytes / _WEIGHT_BYTES_PER_GPU)
        parts = min(_MOST_GPUS, 2 ** math.ceil(math.log2(by_size)))
    return parts * (copies or 1), [gpu for gpu, count in needed.items() if count <= parts]
