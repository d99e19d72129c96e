import pytest

from tests.support.hub import hub, use_in_this_process
from tests.support.repositories import model_files

from .fake_store import fake_store, use_only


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


@pytest.fixture
def store(monkeypatch, tmp_path):
    """A stand-in for S3 and Google Cloud Storage. Retries hardly pause."""
    monkeypatch.setattr("engine.weights.bucket.reader.RETRY_PAUSE_SECONDS", 0.002)
    with fake_store() as server:
        use_only(server.variables, monkeypatch, tmp_path / "home")
        yield server
