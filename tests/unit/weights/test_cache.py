"""The Hub's cache: copies that others made, read-only volumes, and killed downloads."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from engine import Settings, SetupError
from engine.weights.fetch import prepare
from engine.weights.preview import preview
from tests.support.hub import COMMIT
from tests.support.models import ROOT
from tests.support.processes import SPOUT, run, wait_for
from tests.support.repositories import (
    INDEX,
    LARGE,
    SHARDS,
    adapter_files,
    cache_as_runpod,
    exl2_files,
    index,
    model_files,
    read_only,
    write_files,
)

NEW_COMMIT = "d" * 40
# Prints the folder of each part of a deployment, and the one for callers' adapters.
START = """
import json
from engine import Settings
from engine.weights.adapter_download import Scratch
from engine.weights.fetch import prepare

settings = Settings()
prepared = prepare(settings)
parts = {"model": prepared, "draft": prepared.draft} | prepared.adapters
folders = {name: str(part.folder) for name, part in parts.items() if part}
print(json.dumps(folders | {"scratch": str(Scratch(settings.hub_cache).new_folder())}))
"""


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def variables(server, **settings):
    named = {f"SPOUT_{name.upper()}": str(value) for name, value in settings.items()}
    return os.environ | (server.variables if server else {"HF_HUB_OFFLINE": "1"}) | named | {"PYTHONPATH": str(ROOT)}


def start_read_only(cache, server=None, **settings):
    with read_only(cache) as prefix:
        output = run(*prefix, sys.executable, "-c", START, env=variables(server, cache_dir=cache, **settings))
    return {name: Path(folder) for name, folder in json.loads(output).items()}


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def partial_files(cache):
    return set(cache.rglob("*.incomplete"))


@contextmanager
def fetch_stopped_halfway(server, cache, **settings):
    """A `spout fetch` that has every file but half of the last shard. It is killed when the block ends."""
    server.pause_above = LARGE
    server.halfway.clear()
    env = variables(server, cache_dir=cache, **settings)
    with subprocess.Popen([*SPOUT, "fetch"], env=env, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(server.halfway.is_set, process=process)
            wait_for(lambda: any(cache.glob(f"*/snapshots/{server.commit}/{SHARDS[0]}")), process=process)
            yield process
        finally:
            process.kill()


def test_every_part_starts_offline_from_a_read_only_copy_in_lower_case(cache, spare):
    base = "HuggingFaceTB/SmolLM2-135M-Instruct"
    expected = {
        "model": cache_as_runpod(cache, base, model_files()),
        "draft": cache_as_runpod(cache, "Acme/Draft", model_files()),
        "Acme/Tuned": cache_as_runpod(cache, "Acme/Tuned", adapter_files(base)),
        "pirate": cache_as_runpod(cache, "Acme/Pirate", adapter_files(base)),
    }
    found = start_read_only(cache, model="Acme/Tuned", speculation="Acme/Draft", loras='{"pirate": "Acme/Pirate"}')
    assert found.pop("scratch").is_relative_to(spare) and found == expected


def test_a_whole_copy_in_another_case_wins_over_a_partial_one(cache, tmp_path, monkeypatch):
    go_offline(monkeypatch)
    whole = cache_as_runpod(cache, "Acme/Model", model_files())
    write_files(cache / "models--Acme--Model", {"refs/main": COMMIT.encode(), f"snapshots/{COMMIT}/config.json": b"{}"})
    settings = Settings(model="Acme/Model", cache_dir=cache)
    assert prepare(settings).folder == preview(settings, tmp_path / "scratch").checkpoint.folder == whole
    with pytest.raises(SetupError, match="no whole copy of Acme/Model"):
        prepare(Settings(model="Acme/Model", revision="v2", cache_dir=cache))


def test_what_a_read_only_cache_lacks_goes_to_the_spare_one_and_is_found_there(cache, spare, tiny_hub):
    base = cache_as_runpod(cache, "Acme/Model", model_files())
    tiny_hub.repos["Acme/Tuned"] = adapter_files("Acme/Model")
    online, offline = (start_read_only(cache, server, model="Acme/Tuned") for server in (tiny_hub, None))
    assert online["model"] == offline["model"] == base
    assert online["Acme/Tuned"] == offline["Acme/Tuned"] and online["Acme/Tuned"].is_relative_to(spare)


def test_fetch_fails_on_a_read_only_cache_rather_than_fill_another(cache, spare, tiny_hub):
    cache.mkdir()
    with read_only(cache) as prefix:
        env = variables(tiny_hub, model="acme/model", cache_dir=cache)
        done = subprocess.run([*prefix, *SPOUT, "fetch"], env=env, capture_output=True, text=True)
    assert done.returncode == 1 and f"Permission denied: '{cache}" in done.stderr and not spare.exists()


def test_links_and_conversions_need_no_writable_cache_and_use_what_it_has(cache, spare, monkeypatch):
    go_offline(monkeypatch)
    cache_as_runpod(cache, "acme/model", exl2_files())
    cache_as_runpod(cache, "acme/draft", model_files() | {INDEX: index("gone.safetensors")})
    settings = {"model": "acme/model", "speculation": "acme/draft"}
    assert all(folder.is_relative_to(spare) for folder in start_read_only(cache, **settings).values())
    prepared = prepare(Settings(**settings, cache_dir=cache))
    found = start_read_only(cache, **settings)
    assert (found["model"], found["draft"]) == (prepared.folder, prepared.draft.folder)
    assert prepared.folder.is_relative_to(cache) and prepared.draft.folder.is_relative_to(cache)


def test_a_download_killed_three_times_leaves_nothing_and_repeats_no_finished_file(cache, tiny_hub):
    for _ in range(3):
        with fetch_stopped_halfway(tiny_hub, cache, model="acme/model"):
            assert len(partial_files(cache)) == 1
    tiny_hub.go_on.set()
    prepared = prepare(Settings(model="acme/model", cache_dir=cache))
    assert [path.read_bytes() for path in prepared.files] == [tiny_hub.files[name] for name in SHARDS]
    assert not partial_files(cache)
    assert sorted(tiny_hub.sent) == sorted([*tiny_hub.files, *[SHARDS[1]] * 3])


def test_a_live_download_keeps_its_partial_file(cache, tiny_hub):
    settings = Settings(model="acme/model", cache_dir=cache)
    prepare(settings)
    tiny_hub.commit, tiny_hub.files = NEW_COMMIT, model_files(2)
    tiny_hub.sent.clear()
    with fetch_stopped_halfway(tiny_hub, cache, model="acme/model") as live:
        (partial,) = partial_files(cache)
        (partial.parent / "dead.12345678.incomplete").touch()
        assert prepare(settings).folder.name == COMMIT
        assert partial_files(cache) == {partial}
        tiny_hub.go_on.set()
        assert live.wait(60) == 0
    assert prepare(settings).folder.name == NEW_COMMIT and tiny_hub.sent.count(SHARDS[1]) == 1


def test_a_download_outlives_the_loss_of_its_partial_file(cache, tiny_hub):
    """On a volume that ignores locks, another host can delete the partial file as a dead download."""
    tiny_hub.pause_above = LARGE
    with ThreadPoolExecutor(1) as thread:
        fetching = thread.submit(prepare, Settings(model="acme/model", cache_dir=cache))
        wait_for(lambda: tiny_hub.halfway.is_set() and any(cache.glob(f"*/snapshots/*/{SHARDS[0]}")))
        partial_files(cache).pop().unlink()
        tiny_hub.go_on.set()
        assert fetching.result().files[1].read_bytes() == tiny_hub.files[SHARDS[1]]


def test_a_killed_conversion_is_removed_and_a_live_one_is_not(cache, tmp_path):
    converted = write_files(cache / "spout/converted", {"dead.partial/shard": b"", "live.partial/shard": b""})
    with FileLock(converted / "live.lock"):
        prepare(Settings(model=write_files(tmp_path / "model", exl2_files()), cache_dir=cache))
    assert [path.name for path in converted.glob("*.partial")] == ["live.partial"]


@pytest.mark.parametrize("revision", ["", "refs/pr/1"])
def test_the_old_commit_starts_after_a_killed_refresh(cache, tiny_hub, monkeypatch, revision):
    settings = Settings(model="acme/model", revision=revision, cache_dir=cache)
    prepare(settings)
    tiny_hub.commit, tiny_hub.files = NEW_COMMIT, model_files(2)
    with fetch_stopped_halfway(tiny_hub, cache, model="acme/model", revision=revision):
        pass
    with monkeypatch.context() as patch:
        go_offline(patch)
        assert prepare(settings).config["version"] == 1 and not partial_files(cache)
    tiny_hub.go_on.set()
    prepare(settings, refresh=True)
    go_offline(monkeypatch)
    assert prepare(settings).config["version"] == 2


def test_adapters_stay_on_their_old_commits_until_their_new_base_is_whole(cache, tiny_hub, monkeypatch):
    names = {"model": "acme/tuned", "loras": '{"pirate": "acme/pirate"}'}
    tiny_hub.repos = dict.fromkeys(["acme/tuned", "acme/pirate"], adapter_files("acme/old"))
    prepare(Settings(**names, cache_dir=cache))
    tiny_hub.commit, tiny_hub.repos = NEW_COMMIT, dict.fromkeys(tiny_hub.repos, adapter_files("acme/new", 2))
    with fetch_stopped_halfway(tiny_hub, cache, **names):
        assert len(list(cache.glob(f"*/snapshots/{NEW_COMMIT}/adapter_model.safetensors"))) == 2
    go_offline(monkeypatch)
    prepared = prepare(Settings(**names, cache_dir=cache))
    assert prepared.base.name == "acme/old"
    assert [adapter.folder.name for adapter in prepared.adapters.values()] == [COMMIT, COMMIT]


def test_the_old_commit_starts_after_a_refresh_to_a_broken_one(cache, tiny_hub):
    settings = Settings(model="acme/model", cache_dir=cache)
    prepare(settings)
    tiny_hub.commit, tiny_hub.files = NEW_COMMIT, model_files(2) | {SHARDS[0]: b"cut"}
    with pytest.raises(SetupError, match="is cut short"):
        prepare(settings, refresh=True)
    assert prepare(settings).folder.name == COMMIT
