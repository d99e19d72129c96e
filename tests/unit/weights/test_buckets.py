"""Models and adapters from a real S3 server."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest

from engine import Settings, SetupError
from engine.weights.fetch import prepare
from engine.weights.identity import identify
from tests.support.buckets import KEY_ID, PUBLIC, SECRET, seaweed
from tests.support.hub import UNNEEDED, files_of
from tests.support.repositories import SHARDS, adapter_files, model_files, write_files

from .fake_store import use_only

LEFT_BY_A_TRAINER = {"optimizer.pt": b"state", "trainer_state.json": b"{}", "checkpoint-5/config.json": b"{}"}


@pytest.fixture(scope="module")
def server():
    with seaweed() as server:
        server.put(model_files() | UNNEEDED | LEFT_BY_A_TRAINER, "run")
        server.put(model_files(2) | {"sibling.json": b"{}"}, "run-2")
        yield server


@pytest.fixture
def s3(server, monkeypatch, tmp_path):
    use_only(server.variables, monkeypatch, tmp_path / "home")
    monkeypatch.setenv("SPOUT_CACHE_DIR", str(tmp_path / "cache"))
    return server


def test_only_the_needed_files_are_fetched_and_they_then_start_without_keys(s3, monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    seen = []
    prepared = prepare(Settings(model="s3://models/run"), while_downloading=lambda one: seen.append(files_of(one)))
    assert files_of(prepared.folder) == model_files()
    assert seen == [{name: data for name, data in model_files().items() if name not in SHARDS}]
    written = caplog.text + repr(files_of(tmp_path))
    assert SECRET not in written and KEY_ID not in written

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert prepare(Settings(model="s3://models/run/")).folder == prepared.folder
    local = Settings(model=write_files(tmp_path / "copy", model_files()))
    assert identify(local, prepared)["weights"] == identify(local, prepare(local))["weights"]


def test_keys_with_odd_characters(s3):
    files = model_files() | {"additional_chat_templates/tool use.jinja": b"{{ 1 }}", "ü #1 %41+[a]..json": b"{}"}
    assert files_of(prepare(Settings(model=s3.put(files, "my runs/v1..2@best+"))).folder) == files


def test_an_adapter_with_its_base_another_adapter_and_a_draft(s3):
    model, other = (s3.put(adapter_files("s3://models/run/", number), f"lora@{number}") for number in (1, 2))
    prepared = prepare(Settings(model=model, loras={"other": other}, speculation="s3://models/run-2"))
    assert files_of(prepared.folder) == model_files()
    assert prepared.default_adapter.config.lora_alpha == 1 and prepared.adapters["other"].config.lora_alpha == 2
    assert prepared.draft.config["version"] == 2

    with pytest.raises(SetupError, match="was trained on s3://models/run/, but would run on s3://models/run-2"):
        prepare(Settings(model="s3://models/run-2", loras={"other": other}))
    on_purpose = prepare(Settings(model=model, base_model="s3://models/run-2/", loras={"other": other}))
    assert on_purpose.config["version"] == 2


def test_a_fine_tune_without_a_tokenizer_takes_that_of_its_base(s3, tmp_path):
    files = model_files() | {"config.json": b'{"vocab_size": 8, "_name_or_path": "s3://models/run"}'}
    del files["tokenizer.json"]
    prepared = prepare(Settings(model=write_files(tmp_path / "tuned", files)))
    assert (prepared.tokenizer / "tokenizer.json").exists()
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


def test_a_public_prefix_needs_no_keys(s3, monkeypatch):
    url = s3.put(model_files(), f"{PUBLIC}/run")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert files_of(prepare(Settings(model=url)).folder) == model_files()


@pytest.mark.parametrize(
    ("url", "variables", "message"),
    [
        ("s3://models/run", {"AWS_SECRET_ACCESS_KEY": SECRET[::-1]}, r"were refused .*403 SignatureDoesNotMatch"),
        ("s3://models/run", {"AWS_SKIP_SIGNATURE": "true"}, "No credentials were found .* not public"),
        ("s3://models/ru", {}, "There is nothing under s3://models/ru/"),
        ("s3://modles/run", {}, "There is no bucket named modles"),
        ("s3://models/output", {}, "trainer's output, with checkpoint-100, checkpoint-200"),
    ],
)
def test_what_is_wrong_is_named(s3, monkeypatch, url, variables, message):
    s3.put({"checkpoint-100/config.json": b"{}", "checkpoint-200/config.json": b"{}"}, "output")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=message) as refusal:
        prepare(Settings(model=url))
    assert not any(secret in str(refusal.value) for secret in (KEY_ID, SECRET, SECRET[::-1]))


def test_a_download_leaves_nothing_running_for_a_fork_to_inherit(s3):
    script = """
import psutil, sys
from engine.weights.fetch import Settings, prepare
prepare(Settings(model="s3://models/run"))
print("obstore" in sys.modules, psutil.Process().children())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False []"


def test_init_writes_the_url_and_no_credentials(s3, tmp_path):
    command = [sys.executable, "-m", "engine", "init", tmp_path / "project", "--model", "s3://models/run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '"s3://models/run"' in Path(tmp_path, "project/predict.py").read_text()
    written = done.stdout + done.stderr + repr(files_of(tmp_path / "project"))
    assert SECRET not in written and KEY_ID not in written
    assert not list(tmp_path.rglob("*.safetensors"))
