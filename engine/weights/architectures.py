"""Whether the GPU image's vLLM has a model's architecture, whichever vLLM is installed here."""

import json
import re
from functools import cache
from pathlib import Path

from ..request.types import Json


@cache
def registry() -> Json:
    """What tests/support/list_architectures.py read from the vLLM that requirements/gpu.txt pins."""
    return dict(json.loads(Path(__file__).with_name("architectures.json").read_bytes()))


def architecture_problem(config: Json) -> str | None:
    """Why vLLM may not generate text with this model, and what to do about it."""
    listed = config.get("architectures")
    if not (names := list(map(str, listed)) if isinstance(listed, list) else []):
        return "Its config.json names no architecture, so vLLM may not load it."
    if "thinker_config" in config:  # Of an omni model, vLLM loads only the part that writes text.
        names.append(re.sub("(Model|ForConditionalGeneration)$", "ThinkerForConditionalGeneration", names[0]))
    known = registry()
    vllm = f"vLLM {known['vllm']}, which the GPU image has,"
    if any(name in known["generative"] for name in names):
        return None
    for name in names:
        if last := known["removed"].get(name):
            return (
                f"{vllm} no longer supports its architecture, {name}. "
                f"Choose a model of another family, or serve this one with vLLM {last} or older."
            )
        if plugin := known["plugins"].get(name):
            return (
                f"{vllm} runs its architecture, {name}, only with the plugin at {plugin}. "
                "To try that, add the plugin to requirements.txt."
            )
        if name in known["other"]:
            return f"Its architecture, {name}, is not one that generates text."
    return (
        f"{vllm} doesn't list its architecture, {names[0]}. It will try transformers' code for it, which may fail. "
        "Try the model before you build."
    )
