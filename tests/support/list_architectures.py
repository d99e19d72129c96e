"""Rewrites architectures.json from vLLM's registry. It needs only the standard library.

    python3 tests/support/list_architectures.py VLLM

VLLM is vLLM's wheel, or its package folder. The registry is parsed, so that vLLM needn't be able to run here.
"""

import ast
import json
import sys
import zipfile
from pathlib import Path
from typing import Any

_REGISTRY = "model_executor/models/registry.py"


def _constants(source: str) -> dict[str, Any]:
    """A module's constants and `*_MODELS` dicts. Entries that a dict unpacks from another are skipped."""
    found: dict[str, Any] = {}
    for node in ast.parse(source).body:
        match node:
            case ast.Assign([ast.Name(name), *_], ast.Constant(value)):
                found[name] = value
            case ast.Assign([ast.Name(name)], ast.Dict(keys, values)) if name.endswith("_MODELS"):
                entries = zip(keys, values, strict=True)
                found[name] = {ast.literal_eval(key): ast.literal_eval(value) for key, value in entries if key}
    return found


def read_architectures(vllm: Path) -> dict[str, Any]:
    package = zipfile.Path(vllm, "vllm/") if vllm.suffix == ".whl" else vllm
    tables = _constants((package / _REGISTRY).read_text(encoding="utf-8"))
    removed, plugins = tables.pop("_PREVIOUSLY_SUPPORTED_MODELS"), tables.pop("_OOT_SUPPORTED_MODELS")
    # The Transformers backend's tables also hold models for embedding and transcription.
    backend = tables["_TRANSFORMERS_SUPPORTED_MODELS"] | tables["_TRANSFORMERS_BACKEND_MODELS"]
    generative = {name for name, (_, wrapper) in backend.items() if wrapper.endswith("ForCausalLM")}
    generative.update(tables["_TEXT_GENERATION_MODELS"], tables["_MULTIMODAL_MODELS"])
    listed = {name for table, names in tables.items() if table.endswith("_MODELS") for name in names}
    return {
        "vllm": _constants((package / "_version.py").read_text(encoding="utf-8"))["__version__"].partition("+")[0],
        "generative": sorted(generative),
        "other": sorted(listed - generative),
        "removed": dict(sorted(removed.items())),
        "plugins": dict(sorted(plugins.items())),
    }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        architectures = read_architectures(Path(sys.argv[1]))
    except (OSError, KeyError, zipfile.BadZipFile) as error:
        sys.exit(f"{sys.argv[1]} is not vLLM's wheel or package folder, or its registry has changed shape: {error!r}")
    (Path(__file__).parents[2] / "engine/weights/architectures.json").write_text(
        json.dumps(architectures, indent=0) + "\n"
    )
