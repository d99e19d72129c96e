"""The estimate of a first start, and the time limits that `spout init` writes from it."""

import json
import re

import pytest

from engine import Settings
from engine.frontends.init import init, start_time
from engine.frontends.init.deployment import plan_deployment
from engine.frontends.init.folder import Folder
from engine.frontends.init.project import render
from engine.weights.fetch import prepare
from tests.unit.frontends.init.test_init import adapter_files, checkpoint_files, create, write

pytestmark = pytest.mark.usefixtures("surroundings")

LLAMA_70B = {"num_hidden_layers": 80, "hidden_size": 8192, "num_attention_heads": 64, "intermediate_size": 28672}
LLAMA_70B_BYTES = 141_107_412_992
FROM_THE_HUB = {"imports": 60, "download": 161, "loading": 33, "compiling": 124}


def offer_70b(server):
    server.repos["acme/llama"] = checkpoint_files(**LLAMA_70B)
    server.listed_sizes = {"model.safetensors": LLAMA_70B_BYTES}


def estimate(folder, model="acme/llama", **flags):
    return start_time.estimate_start(plan_deployment({"model": model} | flags, Folder(folder)))


@pytest.mark.parametrize(
    ("flags", "changes"),
    [
        ({}, {}),
        ({"model": "acme/tuned"}, {}),
        ({"model": "acme/dora"}, {"merge": 161}),
        ({"model": "acme/exl2"}, {"conversion": 161}),
        ({"speculation": "acme/llama"}, {"download": 322, "loading": 65}),
        ({"engine_args": {"enforce_eager": True}}, {"compiling": 0}),
        ({"engine_args": {"compilation_config": {"mode": 0}}}, {"compiling": 30}),
    ],
)
def test_each_piece_of_work_counts(folder, server, flags, changes):
    server.repos |= {
        "acme/tuned": adapter_files("acme/llama"),
        "acme/dora": adapter_files("acme/llama", use_dora=True),
        "acme/exl2": checkpoint_files(quantization_config={"quant_method": "exl2"}),
    }
    assert estimate(folder, **flags).phases == {name: time for name, time in (FROM_THE_HUB | changes).items() if time}


def test_copied_or_baked_weights_are_not_downloaded(folder, server, tmp_path):
    assert "download" not in estimate(folder, write(tmp_path / "model", checkpoint_files())).phases
    assert estimate(folder, cache_dir=folder / "models").phases == FROM_THE_HUB
    sizes, server.listed_sizes = server.listed_sizes, {}
    prepare(Settings(model="acme/llama", cache_dir=folder / "models"))
    server.listed_sizes = sizes
    assert estimate(folder, cache_dir=folder / "models").seconds == sum(FROM_THE_HUB.values()) - 161


def test_a_cache_outside_the_project_does_not_count_as_baked(folder, server, tmp_path):
    server.listed_sizes = {}
    prepare(Settings(model="acme/llama", cache_dir=tmp_path / "cache"))
    assert "download" in estimate(folder, cache_dir=tmp_path / "cache").phases


def test_a_long_start_is_warned_of_and_gets_its_limits(folder, server, capsys, caplog):
    offer_70b(server)
    create(folder, runpod=True)
    assert "an estimated 1975 s (imports 60, download 1412, loading 283, compiling 220)" in capsys.readouterr().out
    replicate, runpod = caplog.messages
    assert "Replicate ends a set-up after 600 s" in replicate and "leaves about 563 s" in replicate
    assert "RUNPOD_INIT_TIMEOUT=3960. Set it in the endpoint's environment" in runpod
    assert "cog predict --setup-timeout 3960 " in (folder / "README.md").read_text()
    assert (folder / "Dockerfile").read_text().endswith("\nENV RUNPOD_INIT_TIMEOUT=3960\n")
    assert "COG_SETUP_TIMEOUT" not in (folder / "cog.yaml").read_text()  # It would add a limit where Cog has none.


def test_a_short_start_keeps_runpods_default(folder, server, caplog):
    server.listed_sizes = {}
    create(folder, runpod=True)
    assert "RUNPOD_INIT_TIMEOUT=420\n" in (folder / "Dockerfile").read_text() and not caplog.text


def test_an_unknown_size_is_assumed_and_said_to_be(folder, capsys):
    create(folder, "acme/gated", runpod=True)
    assert "That assumes 16 GB of weights" in capsys.readouterr().out
    assert "RUNPOD_INIT_TIMEOUT=780\n" in (folder / "Dockerfile").read_text()


def test_a_worker_that_is_added_later_gets_its_limit(folder, caplog):
    create(folder)
    assert init({}, folder, upgrade=True, runpod=True) == 0
    assert "RUNPOD_INIT_TIMEOUT=780\n" in (folder / "Dockerfile").read_text() and "=780" in caplog.text


def test_an_upgrade_warns_of_a_worker_that_has_no_limit(folder, caplog):
    create(folder, runpod=True)
    (folder / "Dockerfile").write_text(render("Dockerfile"))
    init({}, folder, upgrade=True)
    assert "so set RUNPOD_INIT_TIMEOUT=780 in the endpoint's environment" in caplog.text


def test_a_refresh_names_the_limits_that_the_new_weights_outgrow(folder, tmp_path, caplog):
    model = write(tmp_path / "model", checkpoint_files())
    init({"model": model}, folder, runpod=True, serve=True)
    init({"model": model}, folder, refresh=True)
    assert not caplog.text
    path = folder / "Dockerfile"
    path.write_text(re.sub(r"TIMEOUT=\d+", "TIMEOUT=9000", path.read_text()))
    config = json.loads((tmp_path / "model/config.json").read_text()) | {"num_hidden_layers": 200}
    write(tmp_path / "model", {"config.json": json.dumps(config).encode()})
    init({"model": model}, folder, refresh=True)
    assert "Raise the limit in README.md, Dockerfile.serve, kubernetes.yaml to 1080 s." in caplog.text
