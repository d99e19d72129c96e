"""A project exactly as `spout init --runpod` wrote it at commit f60c6dd must work after `spout init --upgrade`.

Don't bring tests/samples/project_v1 up to date: if it fails, so does someone's project.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import zipfile
from unittest.mock import patch

import pytest

from engine.frontends.init import init
from tests.support.models import ROOT, prompt_ids
from tests.support.thinking import scripted
from tests.unit.frontends.init.test_init import WHEEL, set_up_on

SAMPLE = ROOT / "tests/samples/project_v1"


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """The sample has no wheel, so this makes one with the files that an upgrade reads from it."""
    folder = shutil.copytree(SAMPLE, tmp_path_factory.mktemp("released") / "bot")
    (folder / "vendor").mkdir()
    with zipfile.ZipFile(folder / "vendor/cog_spout-0.1.0-py3-none-any.whl", "w") as wheel:
        wheel.write(SAMPLE / "requirements.txt", "spout/requirements/gpu.txt")
        for name in ("cog.yaml", "Dockerfile"):
            wheel.write(SAMPLE / name, f"spout/frontends/init/files/{name}.jinja")
    with patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        assert init({}, folder, upgrade=True, serve=True) == 0
    return folder


def test_its_predictor_answers_with_its_own_defaults(upgraded, monkeypatch):
    assert (upgraded / "predict.py").read_bytes() == (SAMPLE / "predict.py").read_bytes()
    monkeypatch.setattr("engine.frontends.cog.setup.show_progress", lambda: None)
    backend = scripted("plain", "Arr<|im_end|>")
    predictor = set_up_on(backend, upgraded)
    with predictor.engine as engine:
        assert predictor.healthcheck() and engine.settings.max_model_len == 2048
        assert "".join(asyncio.run(predictor.predict(prompt="Hi", max_tokens=9))) == "Arr"
    (call,) = backend.calls
    assert call.sequences == [prompt_ids({"system_prompt": "You are a pirate.", "prompt": "Hi"})]
    assert (call.request.temperature, call.request.max_new_tokens) == (0.2, 9)


@pytest.mark.parametrize(("script", "flag"), [("handler.py", "--stream"), ("serve.py", "--port")])
def test_its_scripts_run_on_the_wheel_that_it_now_lists(upgraded, tmp_path, script, flag):
    """`--help` stops a script before it starts an engine, once it and predict.py have been imported."""
    assert f"\n./vendor/{WHEEL}\n" in (upgraded / "requirements.txt").read_text()
    shutil.unpack_archive(upgraded / "vendor" / WHEEL, tmp_path, "zip")
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, script, "--help"]
    done = subprocess.run(command, cwd=upgraded, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and flag in done.stdout, done.stderr
