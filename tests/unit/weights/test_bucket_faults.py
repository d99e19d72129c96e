"""Downloads from a bucket that are interrupted, repeated or overtaken, and what the cache holds afterwards."""

import logging
import os
import random
import resource
import shutil
import subprocess
import threading
from contextlib import contextmanager

import psutil
import pytest

from engine import Settings, SetupError
from engine.request.bucket_url import as_prefix
from engine.weights.bucket.reader import reading
from engine.weights.fetch import prepare
from engine.weights.preview import preview
from tests.support.buckets import ISOLATED
from tests.support.hub import files_of
from tests.support.processes import SPOUT, is_alive, together, wait_for
from tests.support.repositories import SHARDS, model_files, read_only, weights, write_files

from .fake_store import fake_store, use_only


@pytest.fixture
def settings(store, tmp_path):
    return Settings(model=store.put(model_files(), "run"), cache_dir=tmp_path / "cache")


def blobs(settings, pattern="*"):
    return list(settings.hub_cache.glob(f"spout/buckets/*/*/blobs/{pattern}"))


@contextmanager
def holding(store, name):
    """The store doesn't send this file until the block ends. Yields an event that is set once it is asked for."""
    asked, released = threading.Event(), threading.Event()
    store.before_get = lambda key: key.endswith(name) and (asked.set(), released.wait(30))
    try:
        yield asked
    finally:
        released.set()


def test_ranges_of_several_files_are_under_way_together_and_join_up(store, tmp_path, caplog):
    caplog.set_level(logging.INFO, "spout")
    sizes = {"uneven": 2**24 + 1, "even": 2**24, "short": 1, "empty": 0}
    files = {name: random.Random(size).randbytes(size) for name, size in sizes.items()}
    all_ranges = threading.Barrier(6, timeout=10)
    store.before_get = lambda key: all_ranges.wait()
    with reading(as_prefix(store.put(files, "run"))) as reader:
        reader.download({name: tmp_path / name for name in files})
    assert files_of(tmp_path) == files
    assert "Downloaded 0.03 of 0.03 GB" in caplog.text


def test_dropped_connections_and_busy_answers_are_retried(store, settings):
    store.faults = {
        "list-type": ["drop", (429, ""), (408, "")],
        SHARDS[1]: ["drop", "cut", (503, "<Code>SlowDown</Code>"), "cut"],
    }
    assert files_of(prepare(settings).folder) == model_files()
    assert not any(store.faults.values())


@pytest.mark.parametrize(("fault", "cause"), [("cut", "connection was lost"), ((500, ""), "it answered 500")])
def test_a_fault_that_lasts_is_named_and_leaves_no_partial_file(store, settings, fault, cause):
    store.faults = {SHARDS[1]: [fault] * 100}
    with pytest.raises(SetupError, match=f"Could not read s3://models/run from .*{cause}"):
        prepare(settings)
    assert not blobs(settings, "*.incomplete")
    with pytest.raises(SetupError, match="not in the cache"):
        prepare(settings, cached_only=True)


@pytest.mark.parametrize(("replaced", "obeys_if_match"), [(SHARDS[1], True), (SHARDS[1], False), ("config.json", True)])
def test_an_object_that_is_replaced_meanwhile_stops_the_download(store, settings, replaced, obeys_if_match):
    store.obeys_if_match = obeys_if_match
    with pytest.raises(SetupError, match="changed while it was being downloaded"):
        prepare(settings, while_downloading=lambda _: store.put({replaced: model_files(2)[replaced]}, "run"))
    assert model_files(2)[replaced] not in [path.read_bytes() for path in blobs(settings)]
    assert not list(settings.hub_cache.rglob("refs"))


def test_a_file_that_is_uploaded_meanwhile_stops_the_download_if_the_model_needs_it(store, settings):
    with pytest.raises(SetupError, match="changed while it was being downloaded"):
        prepare(settings, while_downloading=lambda _: store.put({"chat_template.jinja": b"{{ messages }}"}, "run"))
    store.put({SHARDS[0]: weights(value=2)}, "run")
    folder = prepare(settings, while_downloading=lambda _: store.put({"notes.md": b"Done."}, "run")).folder
    assert (folder / "chat_template.jinja").exists()


def test_one_file_synced_over_an_older_models_shards_is_refused(store, settings):
    store.put({"model.safetensors": weights(value=2)}, "run")
    with pytest.raises(SetupError, match="holds two models: model.safetensors, and the shards in"):
        prepare(settings)


def test_only_fetch_notices_an_overwritten_prefix_and_it_takes_only_what_changed(store, settings, monkeypatch):
    old = prepare(settings).folder
    new = model_files() | {SHARDS[0]: weights(value=2)}
    store.put(new, "run")
    store.faults = {SHARDS[0]: [(403, "")]}
    with pytest.raises(SetupError, match="were refused"):
        prepare(settings, refresh=True)
    store.requests.clear(), store.sent.clear()
    assert prepare(settings).folder == old and not store.requests

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    prepare(settings, refresh=True)
    assert store.sent == [SHARDS[0]]
    assert files_of(prepare(settings).folder) == new and files_of(old) == model_files()


def test_after_a_kill_finished_files_are_kept_and_nothing_else_is(store, settings):
    with holding(store, SHARDS[1]) as asked:
        process = subprocess.Popen([*SPOUT, "fetch", "--model", settings.model, "--cache-dir", settings.hub_cache])
        wait_for(lambda: asked.is_set() and len(blobs(settings)) - len(blobs(settings, "*.*")) == 4, process=process)
        (worker,) = psutil.Process(process.pid).children()
        process.kill()
        process.wait()
        wait_for(lambda: not is_alive(worker), 5)
    assert blobs(settings, "*.incomplete")
    store.requests.clear()
    assert files_of(prepare(settings).folder) == model_files()
    assert [path for path, _ in store.requests if "?" not in path] == [f"/models/run/{SHARDS[1]}"]
    assert len(blobs(settings)) == len(model_files())


def test_two_starts_on_one_volume_download_each_file_once(store, settings):
    one, other = together(prepare, [settings, settings])
    assert one.folder == other.folder and files_of(one.folder) == model_files()
    assert sorted(store.sent) == sorted(model_files())


def test_a_disk_that_is_too_small_is_found_before_the_weights(store, settings, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=10**5)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(SetupError, match="needs .* GB more, and the disk of"):
        prepare(settings)
    assert not set(SHARDS) & set(store.sent)


def test_a_write_that_fails_is_named_and_leaves_no_partial_file(store, settings):
    def limit_files(_):
        (worker,) = [child for child in psutil.Process().children() if "bucket.worker" in " ".join(child.cmdline())]
        worker.rlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))

    with pytest.raises(SetupError, match="File too large"):
        prepare(settings, while_downloading=limit_files)
    assert not blobs(settings, "*.incomplete")


def test_another_endpoint_has_its_own_copy(store, settings, monkeypatch):
    first = prepare(settings).folder
    with fake_store() as other:
        monkeypatch.setenv("AWS_ENDPOINT_URL", other.endpoint)
        with pytest.raises(SetupError, match="nothing under .* The cache has a copy from another endpoint"):
            prepare(settings)
        other.put(model_files(2), "run")
        assert files_of(prepare(settings).folder) == model_files(2)
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.endpoint)
    assert prepare(settings).folder == first


def test_a_baked_or_read_only_cache_starts_with_no_variables(store, settings, monkeypatch, tmp_path):
    prepare(settings)
    use_only(ISOLATED, monkeypatch, tmp_path / "home")
    with pytest.raises(SetupError, match="not in the cache"):  # Here, the URL could mean a bucket at AWS.
        prepare(settings, cached_only=True)

    start = "from engine.weights.fetch import *; print(prepare(Settings(), cached_only=True).folder)"
    variables = os.environ | {"SPOUT_MODEL": settings.model, "SPOUT_CACHE_DIR": str(settings.hub_cache)}
    with read_only(settings.hub_cache) as unprivileged:
        printed = subprocess.check_output([*unprivileged, SPOUT[0], "-c", start], env=variables, text=True)
    assert printed.startswith(str(settings.hub_cache))

    moved = settings.hub_cache.rename(write_files(tmp_path / "image", {"cog.yaml": b""}) / "weights")
    baked = Settings(model=settings.model, cache_dir=moved)
    assert files_of(prepare(baked, cached_only=True).folder) == model_files()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "for-aws-itself")
    with pytest.raises(SetupError, match="not in the cache"):
        prepare(baked, cached_only=True)


def test_a_long_listing_is_read_to_its_end_and_folders_are_not_walked(store, settings):
    store.put({f"{folder}{number}.log": b"" for folder in ("a", "logs/") for number in range(2500)} | {"": b""}, "run")
    assert files_of(prepare(settings).folder) == model_files()
    assert all("delimiter=/" in path and "logs" not in path for path, _ in store.requests if "?" in path)


@pytest.mark.parametrize(
    ("files", "refusal"),
    [({f"{number}.json": b"{}" for number in range(1001)}, "its own prefix"), ({"../up.json": b"{}"}, "only dots")],
)
def test_a_prefix_with_unfit_keys_is_refused(store, settings, files, refusal):
    store.put(files, "run")
    with pytest.raises(SetupError, match=refusal):
        prepare(settings)
    assert not store.sent


def test_a_preview_reads_no_weights_and_does_without_the_store(store, settings, tmp_path):
    found = preview(settings, tmp_path / "one")
    assert found.weight_bytes == sum(len(model_files()[name]) for name in SHARDS)
    assert found.config["vocab_size"] == 8 and not found.local_files
    assert not set(SHARDS) & set(store.sent) and not settings.hub_cache.exists()
    store.faults = {"list-type": ["drop"] * 100}
    assert preview(settings, tmp_path / "two").unread == "its bucket could not be reached"
