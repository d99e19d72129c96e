"""Keeps released import paths and names working after code has moved or been renamed."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ROOT = __name__.rpartition(".")[0]

# Each released module, and the modules where its names are now.
MOVED = {
    "request": ["errors", "limits", "messages", "outputs"],
    "model": [],
    "prompt": ["prompt.prompter"],
    "chat_template": ["prompt.chat_template"],
    "escaping": ["prompt.escaping"],
    "text": ["decoding.text"],
    "vocabulary": ["decoding.vocabulary"],
    "structured": ["decoding.output_format", "backend.vllm.parsers", "model"],
    "decoding.heal": ["decoding.released"],
    "decoding.mix": ["decoding.released"],
    "decoding.sampler": ["decoding.released"],
    "decoding.task": ["backend.protocol"],
    "backend.arguments": ["backend.vllm.arguments", "backend.vllm.environment"],
    "backend.client": ["backend.vllm.client"],
    "backend.lifetime": ["processes"],
    "backend.logs": ["backend.vllm.logs"],
    "backend.startup": ["backend.vllm.hardware", "model"],
    "backend.cpu_worker": ["backend.vllm.cpu.worker"],
    "weights.cpu_codegen": ["backend.vllm.cpu.codegen"],
    "weights.cpu_kernels": ["backend.vllm.cpu.kernels"],
    "weights.cpu_matrix": ["backend.vllm.cpu.matrix"],
    "frontends.http": ["frontends.http.app", "frontends.http.exchange"],
    "frontends.http_gate": ["frontends.http.gate"],
    "frontends.http_server": ["frontends.http.server"],
    "frontends.openai.shapes": ["frontends.openai.events"],
    "frontends.runpod": ["frontends.runpod.worker"],
    "frontends.runpod_jobs": ["frontends.runpod.inputs", "frontends.runpod.variables"],
}
RENAMED = {
    "Backend": "VllmBackend",
    "Job": "KernelArguments",
    "PAIRED": "KEY",
    "Plan": "PreparedRequest",
    "Prompt": "ModelInput",
    "Structure": "output_format_for",
    "Task": "DecodeParams",
    "TextStage": "Detokenizer",
    "Wound": "HealingPrefix",
    "misfit": "unsupported_shape",
    "reopen": "remove_last_token",
    "shorten": "install_fast_paths",
    "start": "load_model",
}


def released_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a released module, which finds the names that it no longer has."""
    homes = [f"{_ROOT}.{home}" for home in MOVED[module.removeprefix(f"{_ROOT}.")]]

    def find(name: str) -> Any:
        if not name.startswith("__"):
            for home in (module, *homes):
                if (current := RENAMED.get(name, name)) in (names := vars(import_module(home))):
                    return names[current]
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


class _MovedModules(MetaPathFinder, Loader):
    """Python asks this last, so it only makes the modules that have no file any more."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        root, _, rest = name.partition(".")
        return ModuleSpec(name, self) if root == _ROOT and rest in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__.removeprefix(f"{_ROOT}.")]:
            import_module(f"{_ROOT}.{home}")  # Importing the CPU's worker is what applies its patches.
        vars(module)["__getattr__"] = released_names(module.__name__)


def install() -> None:
    sys.meta_path.append(_MovedModules())
