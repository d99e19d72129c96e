"""Whether the installed vLLM has a model's architecture. Its registry is parsed, since importing it takes seconds."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..limits import Json

_GENERATIVE = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
_REMOVED = "_PREVIOUSLY_SUPPORTED_MODELS"


@cache
def registry() -> dict[str, set[str]]:
    """The architectures in each of vLLM's tables. It is empty where vLLM is not installed."""
    spec = find_spec("vllm")
    path = Path(spec.origin).parent / "model_executor/models/registry.py" if spec and spec.origin else None
    tables = {}
    for node in ast.parse(path.read_bytes()).body if path and path.exists() else ():
        match node:
            case ast.Assign([ast.Name(name)], ast.Dict(keys)) if name.endswith("_MODELS"):
                tables[name] = {str(key.value) for key in keys if isinstance(key, ast.Constant)}
    return tables


def architecture_problem(config: Json) -> str | None:
    """A sentence on why vLLM may not generate text with this model."""
    names = config.get("architectures") or []
    if not (tables := registry()).keys() >= set(_GENERATIVE):
        return "Its architecture was not checked, as Spout's version of vLLM is not installed here."
    if not names:
        return "Its config.json names no architecture, so vLLM may not load it."
    holders = {table for table, known in tables.items() if known.intersection(names)}
    if holders.intersection(_GENERATIVE):
        return None
    if _REMOVED in holders:
        return f"vLLM no longer supports its architecture, {names[0]}."
    if holders:
        return f"Its architecture, {names[0]}, is not one that generates text."
    return (
        f"vLLM doesn't list its architecture, {names[0]}. It will try transformers' code for it, which may fail. "
        "Try the model before you build."
    )
