"""Each fault on each platform. A start takes a while, so by default each platform meets only some."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.fine_tunes import fine_tune
from tests.support.models import ENDLESS
from tests.support.processes import Server, spout
from tests.support.runners import slow_on_the_cpus_vllm
from tests.support.runpod_queue import worker


def platforms(*by_default):
    marks = {name: () if name in by_default else pytest.mark.slow for name in ("cog", "serve", "runpod")}
    return pytest.mark.parametrize("platform", [pytest.param(name, marks=mark) for name, mark in marks.items()])


def ask(server, platform, fields):
    """The error of one request, or None."""
    if platform == "runpod":
        return server.queue.run(fields).get("error")
    if platform == "cog":
        return server.predict(fields).get("error")
    return server.http.post("/generate/", json=fields).json().get("error", {}).get("message")


def assert_red(server, platform):
    """A RunPod worker has no health to ask for: it exits."""
    if platform == "cog":
        assert server.http.get("/health-check").json()["status"] == "UNHEALTHY"
    elif platform == "serve":
        assert server.http.get("/health").status_code == 503


@contextmanager
def generating(platform, *requests, **settings):
    starting = worker(**settings) if platform == "runpod" else Server(platform, "--port", "0", **settings)
    with ThreadPoolExecutor() as pool, starting as server:
        errors = [pool.submit(ask, server, platform, fields) for fields in requests]
        if platform == "runpod":  # Near its limit, the SDK waits a second before it takes the next job.
            server.wait_for(lambda: server.log.count("| Started.") == len(requests))
        core = server.core
        server.wait_for(lambda: core.cpu_percent(0.5) > 50)
        yield server, errors


@pytest.mark.each_vllm
@slow_on_the_cpus_vllm
@platforms("cog")
def test_killed_engine(platform):
    with generating(platform, ENDLESS, ENDLESS | {"mix_prompt": "Sing."}, ENDLESS, max_concurrency=3) as (
        server,
        errors,
    ):
        server.core.kill()
        killed = time.monotonic()
        assert all("killed by SIGKILL" in error.result(5) for error in errors)
        assert time.monotonic() - killed < 5
        assert_red(server, platform)
        assert server.process.wait(20) == 1
        assert "SIGKILL" in server.log
        server.assert_gone()


@platforms()
def test_paused_engine(platform):
    # The prefill as a whole takes longer than the timeout, and is no stall. Small steps fit in it on a slow CPU too.
    prefill = {"prompt": "word " * 2200, "max_new_tokens": 1}
    settings = {"stall_timeout": 4, "engine_args": '{"max_num_batched_tokens": 128}'}
    with generating(platform, ENDLESS, prefill, **settings) as (server, (endless, prefilled)):
        assert prefilled.result() is None
        server.core.suspend()
        assert "stalled" in endless.result(15)
        assert_red(server, platform)
        assert server.process.wait(20) == 1
        server.assert_gone()


@platforms()
def test_sigterm_gives_a_grace_period(platform):
    short = {"prompt": "Count.", "min_tokens": 50, "max_new_tokens": 50}
    with generating(platform, short, ENDLESS, shutdown_grace=8) as (server, (finishing, endless)):
        server.process.terminate()
        assert finishing.result(20) is None
        assert server.process.wait(20) == 0
        assert "shutting down" in endless.result()
        server.assert_gone()


@pytest.mark.slow
@pytest.mark.small_model
@pytest.mark.parametrize("kind", ["merged", "quantised"])
def test_a_fine_tune_that_is_killed_among_drafts_fails_cleanly(kind, tmp_path):
    drafted = ENDLESS | {"prediction": "1, 2, 3, " * 500}
    with generating("serve", drafted, ENDLESS, model=fine_tune(kind, tmp_path)) as (server, errors):
        server.core.kill()
        assert all("killed by SIGKILL" in error.result(5) for error in errors)
        assert server.http.get("/ping").status_code == 503
        assert server.process.wait(20) == 1
        server.assert_gone()


@platforms()
def test_sigkill_leaves_no_process(platform):
    with worker() if platform == "runpod" else Server(platform, "--port", "0") as server:
        server.core.suspend()  # Not even one that can't notice.
        server.process.kill()
        server.assert_gone()


@pytest.mark.parametrize("command", ["cog", "serve"])
def test_port_in_use(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = spout(command, "--port", taken.getsockname()[1])
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "Address already in use" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "arguments", "cause"),
    [
        (["cog", "--port", "0"], '{"colour": 1}', "no engine argument named colour"),
        pytest.param(
            ["run", "Hi"],
            '{"kv_cache_memory_bytes": 900000000000000}',
            "memory",
            marks=pytest.mark.small_model,
        ),
    ],
)
def test_a_failed_start_gives_its_cause(command, arguments, cause):
    done = spout(*command, engine_args=arguments)
    message = done.stderr[done.stderr.rindex("spout: ") :]
    assert done.returncode == 1
    assert cause in message and len(message.splitlines()) <= 2
