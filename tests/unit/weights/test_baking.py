"""What `spout fetch` and `cog predict` leave in a project, `cog push` must be able to read as another user."""

import asyncio
import os
import stat

import pytest

from engine import Settings, SetupError
from engine.backend.vllm.compile_cache import CACHES
from engine.frontends.cog import setup
from engine.frontends.cog.prediction import set_up, start_prediction
from engine.weights.adapter_download import Scratch
from engine.weights.baking import make_baked_files_readable
from engine.weights.fetch import prepare
from tests.support.models import SMALL
from tests.support.repositories import exl2_files, write_files
from tests.support.thinking import scripted


class Predictor:
    async def predict(self, prompt=""):
        return start_prediction(self.engine, {"prompt": prompt}, lambda *_: None)


@pytest.fixture
def cache(tmp_path):
    """A project's cache, under a umask that makes everything private."""
    umask = os.umask(0o077)
    yield write_files(tmp_path / "project", {"cog.yaml": b""}) / "models"
    os.umask(umask)


@pytest.fixture(autouse=True)
def unchanged_logging(monkeypatch):
    monkeypatch.setattr(setup, "show_progress", lambda: None)


def modes(*folders):
    paths = [path for folder in folders for path in [folder, *folder.rglob("*")]]
    return {path: stat.S_IMODE(path.stat().st_mode) for path in paths}


def unreadable(folder):
    return [path for path, mode in modes(folder).items() if ~mode & (0o555 if path.is_dir() else 0o444)]


def compile_kernels(cache, name):
    write_files(cache / "spout", {f"{folder}/{name}/kernel": b"" for folder in CACHES.values()})
    assert unreadable(cache)


def test_fetched_and_converted_weights(cache, tiny_hub):
    tiny_hub.files = exl2_files()
    assert prepare(Settings(model="acme/exl2", cache_dir=cache), refresh=True).folder.is_relative_to(cache)
    assert unreadable(cache) == []


def test_kernels_of_the_set_up_and_of_the_prediction(cache):
    predictor = Predictor()
    backend = scripted("plain", "Woof.<|im_end|>")
    compile_kernels(cache, "set-up")
    predictor.engine = set_up(predictor, make_engine=backend.engine, model=SMALL, cache_dir=cache, log="off")
    with predictor.engine:
        assert unreadable(cache) == []
        output = asyncio.run(predictor.predict("Hi"))
        compile_kernels(cache, "prediction")
        assert "".join(output) == "Woof."
        assert unreadable(cache) == []


def test_kernels_of_a_set_up_that_failed(cache):
    def compile_and_fail(_):
        compile_kernels(cache, "set-up")
        raise SetupError("The GPU's memory is full.")

    with pytest.raises(SetupError, match="memory is full"):
        set_up(Predictor(), make_engine=compile_and_fail, cache_dir=cache)
    assert unreadable(cache) == []


def test_only_read_access_is_added_and_only_to_what_is_cached(cache, tmp_path):
    outside = write_files(tmp_path / "outside", {"secret": b"", "linked": b""})
    write_files(cache.parent, {".env": b"", "models/token": b"", "models/notes/mine": b""})
    compile_kernels(cache, "set-up")
    (cache / "spout/file").symlink_to(outside / "secret")
    (cache / "spout/hard").hardlink_to(outside / "linked")
    for link in ("spout/folder", "models--acme--linked"):
        (cache / link).symlink_to(outside)
    before = modes(tmp_path)
    make_baked_files_readable(cache)
    changed = {path: mode for path, mode in modes(tmp_path).items() if mode != before[path]}
    kernels = modes(*(cache / "spout" / folder for folder in CACHES.values()))
    assert changed == {path: 0o755 if path.is_dir() else 0o644 for path in [cache, cache / "spout", *kernels]}


@pytest.mark.parametrize("where", ["outside the project", "linked from the project", "in a home with a cog.yaml"])
def test_any_other_cache_keeps_its_modes(cache, tmp_path, monkeypatch, where):
    if where == "outside the project":
        cache = tmp_path / "elsewhere"
    elif where == "linked from the project":
        (tmp_path / "elsewhere").mkdir()
        cache.symlink_to(tmp_path / "elsewhere")
    else:
        monkeypatch.setenv("HOME", str(cache.parent))
    compile_kernels(cache, "set-up")
    before = modes(tmp_path)
    make_baked_files_readable(cache)
    assert modes(tmp_path) == before


def test_callers_adapters_are_never_baked(cache, spare):
    scratch = Scratch(cache)
    assert scratch.new_folder().is_relative_to(spare) and not cache.exists()
    scratch.close()
