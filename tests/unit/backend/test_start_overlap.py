"""The work that a start overlaps with vLLM's, and the import that it defers."""

import os
import subprocess
import sys
import tempfile
import threading

import psutil
import pytest

from engine.backend.vllm.cpu import has_v1_runner
from engine.backend.vllm.overlap import start_beside
from engine.weights.read_ahead import reading_ahead


def test_the_work_begins_after_the_fork_and_before_the_cores_are_ready():
    events, asked, worked = [], threading.Event(), threading.Event()

    def start():
        assert asked.wait(30)
        events.append("forked")
        assert worked.wait(30)
        events.append("ready")
        return "client"

    def cores_exist():
        forked = "forked" in events
        asked.set()
        return forked

    def work():
        events.append("worked")
        worked.set()
        return "made"

    assert start_beside(start, work, cores_exist, pytest.fail) == ("client", "made")
    assert events == ["forked", "worked", "ready"]


def test_work_that_fails_ends_the_cores_and_is_the_cause():
    killed = threading.Event()

    def start():
        assert killed.wait(30)
        raise RuntimeError("The core was killed.")

    with pytest.raises(ZeroDivisionError):
        start_beside(start, lambda: 1 / 0, lambda: True, killed.set)


def test_a_start_that_fails_before_the_fork_is_the_cause():
    with pytest.raises(ZeroDivisionError):
        start_beside(lambda: 1 / 0, pytest.fail, lambda: False, pytest.fail)


def test_the_work_is_done_where_vllm_forks_nothing():
    assert start_beside(lambda: "client", lambda: "made", lambda: False, pytest.fail) == ("client", "made")


@pytest.mark.parametrize(("most", "expected"), [(2**30, 6 * 2**20), (4 * 2**20, 4 * 2**20)])
def test_reading_ahead_goes_through_the_files_up_to_its_bound(tmp_path, most, expected):
    files = [tmp_path / name for name in "ab"]
    for path in files:
        path.write_bytes(os.urandom(3 * 2**20))
    before = psutil.Process().io_counters().read_chars
    with reading_ahead([*files, tmp_path / "missing"], most):
        for thread in threading.enumerate():
            if thread.name == "spout-read-ahead":
                thread.join()
    assert expected <= psutil.Process().io_counters().read_chars - before < expected + 2**20


@pytest.mark.slow
@pytest.mark.skipif(not has_v1_runner(), reason="only the CPU's vLLM imports it at the start")
def test_vllms_web_api_is_imported_only_when_its_class_is_asked_about():
    program = """
import sys
from engine.backend.vllm.startup import import_vllm
import_vllm("cpu")
assert "vllm.parser" not in sys.modules
from vllm.v1.structured_output import ParserEngineReasoningAdapter as stand_in
from vllm.parser.engine.adapters import ParserEngineReasoningAdapter as real
assert isinstance(real.__new__(real), stand_in) and not isinstance("text", stand_in)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_several_shards_are_read_at_once(tmp_path, monkeypatch):
    for path in (files := [tmp_path / str(number) for number in range(4)]):
        path.write_bytes(b"weights")
    meeting = threading.Barrier(len(files) + 1)
    monkeypatch.setattr("os.sendfile", lambda *_: meeting.wait(30) * 0)
    with reading_ahead(files, 100):
        assert meeting.wait(30) in range(5)


@pytest.mark.each_vllm
def test_a_models_class_is_inspected_in_a_fork_and_a_failure_is_vllms():
    program = """
import os, sys
from engine.backend.vllm.startup import import_vllm
from engine.settings import installed_device
import_vllm(installed_device())
from vllm.model_executor.models import registry
from engine.backend.vllm.patches import inspection
inspection._in_new_python = lambda fn: "in a new Python"
assert registry._run_in_subprocess(os.getppid) == os.getpid()
assert registry._run_in_subprocess(lambda: 1 / 0) == "in a new Python"
info = registry.ModelRegistry.models["GPT2LMHeadModel"].inspect_model_cls()
assert info.is_text_generation_model
"""
    with tempfile.TemporaryDirectory() as empty:
        subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"VLLM_CACHE_ROOT": empty})
