"""What to know about a model before a long build: which GPUs hold it, and what may stop it."""

import shlex
from dataclasses import dataclass, field

from ...request.bucket_url import as_prefix
from ...request.types import Json
from ...weights.architectures import architecture_problem
from ...weights.shape import positive
from ...weights.sizing import GIB, GPUS
from .deployment import Deployment


@dataclass
class Advice:
    summary: str = ""
    sampling: str = ""
    """The sampling defaults that come from the checkpoint, as a sentence."""
    saving: str = ""
    """What `spout quantize` would save, as a sentence."""
    rows: list[tuple[str, str, str]] = field(default_factory=list)
    """A table whose first row is its heading. It is empty if the model's dimensions are unknown."""
    warnings: list[str] = field(default_factory=list)


def advise(deployment: Deployment) -> Advice:
    advice, model, settings = Advice(warnings=list(deployment.warnings)), deployment.model, deployment.settings
    if taken := {
        name: value for name, value in deployment.checkpoint_defaults.items() if name not in settings.defaults
    }:
        advice.sampling = f"From its generation_config.json, the defaults are {listed(taken)}."
    for source in deployment.sources:
        if source.restriction:
            advice.warnings.append(
                f"{source.name} is {source.restriction}, and no token is written into the project. "
                "Bake the weights into the image, as its README.md shows, or set HF_TOKEN where the model runs."
            )
        if source.unread:
            advice.warnings.append(f"{source.name} was not checked, as {source.unread}.")
    if buckets := [source.name for source in deployment.sources if as_prefix(source.name)]:
        advice.warnings.append(
            f"Each cold start downloads {', '.join(buckets)}, and no credentials or endpoint are written into the "
            "project. Set the bucket's variables where the model runs, or bake the weights in, as README.md shows."
        )
    if not model.checkpoint:
        advice.warnings.append("If the model takes images or thinks, add those inputs as README.md shows.")
        return advice
    if model.config and (problem := architecture_problem(model.config)):
        code = "auto_map" in model.config and not settings.trust_remote_code
        advice.warnings.append(f"{model.name}: {problem}" + code * " Its own code runs only with --trust-remote-code.")
    if not (footprint := deployment.footprint):
        advice.summary = f"The weights' files take {model.weight_bytes / GIB:.1f} GiB. The context can't be estimated."
        return advice
    advice.summary = (
        f"The weights take about {footprint.weight_bytes / GIB:.1f} GiB on a GPU, "
        f"and the model's own context is {footprint.context:,} tokens."
    )
    if smaller := footprint.bytes_in_4_bits:
        advice.saving = (
            f"In 4 bits the weights would take about {smaller / GIB:.1f} GiB, which leaves more for the KV cache:\n\n"
            f"  spout quantize {shlex.quote(settings.model_name)} OUT --data YOUR_EXAMPLES"
        )
    if footprint.wanted_context > footprint.context:
        advice.warnings.append(
            f"--max-model-len is above the model's own {footprint.context:,}, which vLLM refuses by default."
        )
    fits = {gpu: footprint.fit(gpu) for gpu in GPUS}
    advice.rows = [("GPU", "Context", "Tokens in the KV cache")] + [
        (f"{fit.gpus} x {gpu}", f"{fit.context:,}", f"{round(fit.cache_tokens, -3):,}") if fit else (gpu, "no fit", "")
        for gpu, fit in fits.items()
    ]
    if (parts := positive(settings.engine_args.get("tensor_parallel_size"))) and not footprint.splits_into(parts):
        advice.warnings.append(
            f"vLLM may refuse a tensor_parallel_size of {parts}: the heads, widths or quantisation groups of the model "
            "or its draft don't divide by it. Leave it out, and Spout chooses one that does."
        )
    elif not any(fits.values()):
        advice.warnings.append("No listed GPU holds it. Try a quantised checkpoint, or a smaller --max-model-len.")
    return advice


def listed(defaults: Json) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in defaults.items())
