from importlib import import_module

import pytest

from engine import Settings
from engine.backend.vllm.environment import apply_environment


@pytest.fixture(scope="module")
def cpu_worker():
    """The CPU worker's module. Importing it patches vLLM for the rest of the process."""
    apply_environment(Settings(), "cpu")
    return import_module("engine.backend.vllm.cpu.worker")
