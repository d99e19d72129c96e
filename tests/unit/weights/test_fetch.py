import errno
import subprocess
import sys
from pathlib import Path

import pytest

from engine import Settings, SetupError
from engine.weights.fetch import prepare
from tests.support.adapters import write_adapter
from tests.support.hub import COMMIT, UNNEEDED, files_of, hub
from tests.support.processes import environment, spout, together, wait_for


@pytest.mark.slow
def test_a_fetch_survives_a_kill_and_a_rival_and_then_needs_no_hub(tmp_path):
    settings = {"model": "test/model", "revision": "v2", "cache_dir": tmp_path}
    with hub() as server:
        command, variables = [sys.executable, "-m", "engine", "fetch"], environment(**settings) | server.variables
        with subprocess.Popen(command, env=variables, stderr=subprocess.DEVNULL) as killed:
            wait_for(server.halfway.is_set, process=killed)
            killed.kill()
        assert not list(tmp_path.glob("*/snapshots/*/model.safetensors"))
        server.go_on.set()
        both = together(lambda _: spout("fetch", variables=server.variables, **settings), [1, 2])
    assert [done.returncode for done in both] == [0, 0], both
    assert Path(both[0].stdout.strip(), "model.safetensors").read_bytes() == server.files["model.safetensors"]
    assert (tmp_path / "models--test--model/refs/v2").exists() and not list(tmp_path.rglob("*.incomplete"))
    assert not server.asked & UNNEEDED.keys()
    assert {path.split("/")[4] for path in server.paths if path.endswith(".safetensors")} == {COMMIT}
    assert server.tokens == {"Bearer hf_testsecret"} and "testsecret" not in str(both)
    # The stand-in has closed, so this runs on the cache alone.
    assert prepare(Settings(**settings)).folder == Path(both[0].stdout.strip())
    offline = spout("run", "Hi", "--max-tokens", "2", "--json", variables=server.variables, **settings)
    assert '"completion_tokens": 2' in offline.stdout, offline.stderr


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"model": "test/gated"}, "Accept its terms"),
        ({"model": "test/misspelt"}, "Check the spelling"),
        ({"model": "not a name"}, "Check the spelling"),
        ({"model": "test/model", "revision": "no-such"}, "SPOUT_REVISION"),
    ],
)
def test_hub_errors_say_what_to_do(tmp_path, settings, advice):
    with hub() as server:
        done = spout("fetch", variables=server.variables, cache_dir=tmp_path, **settings)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
    assert advice in done.stderr and "testsecret" not in done.stderr


def test_full_disk(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", fail)
    with pytest.raises(SetupError, match="is full. Free some, or set SPOUT_CACHE_DIR"):
        prepare(Settings(model="test/model", cache_dir=tmp_path))


def test_fetch_bakes_an_adapter_with_its_base_and_prints_the_adapter(tmp_path):
    with hub() as server:
        server.go_on.set()
        server.repos["test/pirate"] = files_of(write_adapter(tmp_path / "pirate", base_name="test/model"))
        done = spout("fetch", variables=server.variables, model="test/pirate", cache_dir=tmp_path)
    offline = {"HF_HUB_OFFLINE": "1"}
    assert "models--test--pirate" in done.stdout and any(tmp_path.glob("models--test--model/*/*/model.safetensors"))
    assert spout("fetch", variables=offline, model=done.stdout.strip(), cache_dir=tmp_path).stdout == done.stdout
