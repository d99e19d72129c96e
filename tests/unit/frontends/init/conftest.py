import logging

import pytest

from tests.support.hub import hub, use_in_this_process
from tests.support.repositories import LLAMA_8B_BYTES
from tests.unit.frontends.init.test_init import built_wheel, checkpoint_files


@pytest.fixture(scope="module")
def server():
    with hub() as server:
        yield server


@pytest.fixture
def surroundings(server, monkeypatch, tmp_path, caplog):
    """The stand-in Hub, with one model that it lists at Llama 3.1 8B's size, and a wheel that is built only once."""
    use_in_this_process(server, monkeypatch)
    server.repos, server.listed_sizes = {"acme/llama": checkpoint_files()}, {"model.safetensors": LLAMA_8B_BYTES}
    server.asked.clear()
    for module in ("command", "upgrade"):
        monkeypatch.setattr(f"engine.frontends.init.{module}.make_wheel", built_wheel)
    monkeypatch.setattr(logging.getLogger("spout"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("spout"), "propagate", False)
    monkeypatch.setattr("engine.frontends.cog.setup.show_progress", lambda: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "My bot"
