import pytest

from tests.support.hub import hub, use_in_this_process
from tests.support.repositories import model_files


@pytest.fixture
def tiny_hub(monkeypatch):
    """A stand-in Hub that gives a tiny model for any id. Retries don't pause."""
    monkeypatch.setattr("engine.weights.hub.RETRY_PAUSE_SECONDS", (0, 0))
    with hub(model_files()) as server:
        use_in_this_process(server, monkeypatch)
        yield server


@pytest.fixture
def spare(tmp_path, monkeypatch):
    """Where Spout writes what the cache can't take."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    return tmp_path / "xdg/spout"
