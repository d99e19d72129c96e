"""`--url`: the commands and their engine, against the real HTTP app over a scripted model."""

import asyncio
import io
import json
import re
import socket
import threading
from concurrent.futures import CancelledError
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from unittest.mock import patch

import pytest

from engine import Chunk, EngineError, Request, RequestError, Settings, SetupError, SpoutError, Summary
from engine.backend.protocol import Step
from engine.frontends.cli.connect import open_engine
from engine.frontends.cli.main import main
from engine.frontends.http.generate import generate_request
from engine.frontends.remote.wire import base_url, read_chunk, request_body
from engine.request.errors import ContextLengthError
from engine.request.outputs import TokenLogprob
from engine.runtime.stream import join
from tests.support.loopback import on_loopback
from tests.support.models import ONE_CHAT, SMALL, WEATHER
from tests.support.pictures import disc
from tests.support.processes import spout, wait_for
from tests.support.terminal import serving
from tests.support.thinking import model_of, scripted

TEXT = "Köln has 🦩."
REPLY = f"<think>\nTwo and two.\n</think>\n\n{TEXT}<|im_end|>"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
ROOT_PAGE = json.dumps({"model": "m", "max_model_len": 8, "status": "ok"}).encode()


@pytest.fixture
def backend():
    return scripted("smollm3", REPLY)


@pytest.fixture
def url(backend):
    with backend.engine() as engine, serving(engine) as url:
        yield url


@pytest.fixture
def command(backend, monkeypatch, capsys):
    def run(*arguments, stdin=""):
        monkeypatch.setattr("engine.frontends.cli.main.show_progress", lambda: None)
        monkeypatch.setattr("sys.argv", ["spout", *map(str, arguments)])
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as end:
            main(backend.engine)
        return end.value.code, *capsys.readouterr()

    return run


def hold(backend, then=None):
    """Each answer now has one word, and then raises `then` or waits to be cancelled."""

    async def tokens(params):
        backend.running += 1
        try:
            yield Step(model_of("smollm3").prompter.encode_continuation("Hello"))
            if then:
                raise then
            await asyncio.Event().wait()
        finally:
            backend.running -= 1

    backend.tokens = tokens


@contextmanager
def other_server(reply):
    """`reply` takes a request's method and path, and gives the bytes to answer with, or None to stay silent."""
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if (data := reply(self.command, self.path)) is None:
                over.wait()
            else:
                self.wfile.write(data)

        do_GET = do_POST = answer

    with on_loopback(Handler) as server:
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            over.set()


def http(status, body=b"", header="Content-Type: text/event-stream"):
    return f"HTTP/1.0 {status}\r\n{header}\r\n\r\n".encode() + body


def without_times(text):
    return re.sub(r"first after .* tokens/s", "", text)


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "Hi", "--thinking"],
        ["run", "Hi", "--max-tokens", "4"],
        ["run", "Hi", "--mix-prompt", "Ho", "--mix-alpha", "0:1:0.25"],
        ["run", "Hi", "--lora", "missing"],
        ["run", "word " * 5000],
        ["chat", "--system-prompt", "Be brief."],
    ],
    ids=["reasoning", "cut", "sweep", "lora", "overflow", "chat"],
)
def test_a_command_prints_what_it_does_locally(command, url, arguments):
    local, remote = (
        command(*arguments, "--seed", 1, *where, stdin="Hi\nAgain\n") for where in (["--model", SMALL], ["--url", url])
    )
    assert local[1] or local[2]
    assert (*remote[:2], without_times(remote[2])) == (*local[:2], without_times(local[2]))


@pytest.mark.parametrize(
    ("reply", "flags", "key"),
    [
        (REPLY, ["--json"], "reasoning"),
        (REPLY, ["--logprobs", 1, "--return-token-ids"], "logprobs"),
        (CALL, ["--json", "--no-thinking", "--tools", json.dumps([WEATHER])], "tool_calls"),
    ],
)
def test_json_holds_what_it_does_locally(backend, command, url, reply, flags, key):
    def whole(*where):
        status, out, _ = command("run", "Hi", "--seed", 1, *flags, *where)
        lines = [json.loads(line) for line in re.sub(r'"id": "[^"]*"', '"id": ""', out).splitlines()]
        joined = {}
        for line in lines:  # Chunks merge as the reader's pace has it.
            for name, value in line.items():
                if not isinstance(value, float):
                    joined[name] = joined[name] + value if name in joined else value
        return status, joined

    backend.script(reply)
    local = whole("--model", SMALL)
    assert local[1][key] and whole("--url", url) == local


def test_a_chunk_survives_the_wire():
    token = TokenLogprob(5, b"\xf0\x9f", -1.5, top_logprobs=(TokenLogprob(6, b"a", -0.5),))
    chunk = Chunk(
        "a", Summary("stop", 1, 2, 3, 0.5, 4.0), (), (5,), (token,), (1,), (TokenLogprob(1, b"b"),), None, "r"
    )
    assert read_chunk(json.loads(json.dumps(chunk.to_json("response") | {"newer": 1}))) == chunk


def test_the_body_has_only_what_was_set_and_means_the_same():
    assert json.loads(request_body(Request("Hi", top_k=50))) == {"prompt": "Hi", "top_k": 50, "stream": True}
    for fields in (ONE_CHAT, {"prompt": "Hi", "tools": [WEATHER], "logit_bias": {5: 1}, "lora": "pirate"}):
        request = Request(**{"max_new_tokens": 9} | fields)
        assert generate_request(json.loads(request_body(request)), {}) == (request, True)


def test_image_files_reach_the_model(tmp_path):
    from engine.prompt.images import load_images

    (path := tmp_path / "red.png").write_bytes(disc("red"))
    sources = [path, disc("blue")]
    sent = json.loads(request_body(Request("Hi", images=sources)))["images"]
    assert asyncio.run(load_images(sent)) == asyncio.run(load_images(sources))
    with pytest.raises(RequestError, match="image 2 can't be read from .*: Is a directory"):
        request_body(Request("Hi", images=[path, tmp_path]))


def test_the_clients_defaults_are_sent_and_a_request_overrides_them(url, backend):
    with open_engine(Settings(url=url, temperature=0.1, top_k=7)) as engine:
        assert join(list(engine.stream(Request("Hi", top_k=50)))).text == TEXT
    request = backend.calls[-1].request
    assert (request.temperature, request.top_k) == (0.1, 50) and "top_p" not in request.model_fields_set


def test_many_streams_wait_for_a_small_queue(backend, monkeypatch):
    monkeypatch.setattr("engine.frontends.remote.engine.RETRY_SECONDS", 0.01)
    with (
        backend.engine(max_concurrency=2, max_queue=1) as server,
        serving(server) as url,
        open_engine(Settings(url=url), max_concurrency=8) as engine,
    ):
        streams = [engine.stream(Request("Hi", seed=seed)) for seed in range(40)]
        answers = [join(list(stream)) for stream in streams]
    assert [(answer.text, answer.summary.seed) for answer in answers] == [(TEXT, seed) for seed in range(40)]
    assert len(backend.calls) == 40


def test_cancelling_and_closing_free_the_server(url, backend):
    hold(backend)
    with open_engine(Settings(url=url)) as engine:
        first, second, news = engine.stream("Hi"), engine.stream("Hi"), threading.Event()
        first.watch(news.set)
        assert wait_for(first.poll).text == "Hello" and first.started and news.is_set()
        wait_for(lambda: backend.running == 2)
        first.cancel()
        wait_for(lambda: backend.running == 1)
        with pytest.raises(CancelledError):
            first.poll()
    wait_for(lambda: not backend.running)
    for attempt in (lambda: list(second), lambda: engine.stream("Hi")):
        with pytest.raises(EngineError, match="closed"):
            attempt()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("spout-remote")]


def test_errors_keep_their_kind(backend):
    with backend.engine() as server, serving(server) as url, open_engine(Settings(url=url)) as engine:
        with pytest.raises(ContextLengthError) as overflow:
            list(engine.stream("word " * 5000))
        assert (overflow.value.field, overflow.value.context) == ("prompt", 4096)
        hold(backend, then=SpoutError("Only this one failed."))
        with pytest.raises(SpoutError, match="Only this one") as failure:
            list(engine.stream("Hi"))
        assert type(failure.value) is SpoutError
        hold(backend)
        wait_for((stream := engine.stream("Hi")).poll)
        server.halt("The core died.")
        for attempt in (lambda: list(stream), lambda: list(engine.stream("Hi")), lambda: open_engine(engine.settings)):
            with pytest.raises(EngineError, match="The core died."):
                attempt()


def test_the_key(backend, command, monkeypatch):
    with backend.engine(api_key="right") as engine, serving(engine) as url:
        assert command("run", "Hi", "--url", url) == (
            1,
            "",
            f"spout: The server at {url} needs a key. Set SPOUT_API_KEY.\n",
        )
        for key, message in (("wrong", "refused the key"), ("two\nlines", "line break")):
            monkeypatch.setenv("SPOUT_API_KEY", key)
            status, _, err = command("chat", "--url", url)
            assert status == 1 and message in err and key not in err
        monkeypatch.setenv("SPOUT_API_KEY", "right\n")
        assert command("run", "Hi", "--url", url)[:2] == (0, TEXT)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("localhost:8000", "http://localhost:8000"),
        (" HTTP://localhost:8000/ ", "http://localhost:8000"),
        ("[::1]:8000/v1/", "http://[::1]:8000"),
        ("https://example.com/llm/v1/chat/completions", "https://example.com/llm"),
        ("http://v1/generate/", "http://v1"),
    ],
)
def test_addresses(typed, meant):
    assert base_url(typed) == meant


@pytest.mark.parametrize(
    "typed", ["8000", ":8000", "ftp://a", "a:port", "a:99999", "a b", "a..b", "[::1", "u:secret@a", "a?secret"]
)
def test_bad_addresses(typed):
    with pytest.raises(SetupError, match="SPOUT_URL") as error:
        base_url(typed)
    assert "secret" not in str(error.value)


def test_a_server_that_is_down_or_still_loading(command, monkeypatch):
    monkeypatch.setattr("engine.frontends.remote.server.CONNECT_SECONDS", 0.2)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{port.getsockname()[1]}"
        assert f"Can't reach http://{url}: Connection refused." in command("run", "Hi", "--url", url)[2]
        port.listen()
        assert "still loading" in command("run", "Hi", "--url", url)[2]


def test_https_to_a_plain_server(command, url):
    assert "takes http://" in command("run", "Hi", "--url", url.replace("http", "https"))[2]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (http("200 OK", b"<html>"), "is not the address of a `spout serve`"),
        (http("404 Not Found", b'{"detail": "Not Found"}'), "404 Not Found to GET /"),
        (http("502 Bad Gateway"), "or a proxy before it, answered 502"),
        (http("308 Moved", header="Location: /elsewhere"), "redirects to /elsewhere"),
        (b"SSH-2.0\r\n\r\n", "is not HTTP"),
        (b"", "was cut"),
    ],
)
def test_a_server_that_is_not_spout(command, reply, message):
    with other_server(lambda *_: reply) as url:
        status, out, err = command("run", "Hi", "--url", url)
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err


@pytest.mark.parametrize(
    ("reply", "shown", "message"),
    [
        (http("200 OK", b'data: {"response": "Half"}\n\ndata: {"resp'), "Half", "cut before the answer ended"),
        (
            http("200 OK", b'data: {"response": "Half"}\n\n', "Content-Type: text/event-stream\r\nContent-Length: 99"),
            "Half",
            "cut before the answer ended",
        ),
        (http("200 OK", b"data: [1]\n\n"), "", "could not be read"),
        (None, "", "stopped answering"),
    ],
)
def test_an_answer_that_breaks_off(command, reply, shown, message):
    with other_server(lambda _, path: http("200 OK", ROOT_PAGE) if path in ("/", "/readiness") else reply) as url:
        status, out, err = command("run", "Hi", "--url", url, *([] if reply else ["--stall-timeout", 0.2]))
    assert (status, out) == (1, shown) and message in err and len(err.strip().splitlines()) == 1


def test_a_long_wait_on_a_healthy_server_is_no_stall(url, backend):
    hold(backend)
    with open_engine(Settings(url=url, stall_timeout=2)) as engine:
        wait_for((stream := engine.stream("Hi")).poll)
        with patch.object(engine._server, "health", wraps=engine._server.health) as health:
            wait_for(lambda: health.call_count == 2, 20)
        assert stream.poll() is None


def test_settings_without_effect_are_named(url):
    done = spout("run", "Hi", "--url", url, "--quantization", "8bit", "--max-concurrency", 2)
    (warning,) = [line for line in done.stderr.splitlines() if "Warning" in line]
    assert done.stdout == TEXT and SMALL in warning and "SPOUT_QUANTIZATION" in warning
    assert "CONCURRENCY" not in warning and "ENGINE_ARGS" not in warning


def test_a_server_with_another_model_than_the_one_named_is_refused(command, backend):
    with backend.engine(served_name="alias") as engine, serving(engine) as url:
        status, out, err = command("run", "Hi", "--url", url, "--model", "other/model")
        assert (status, out) == (1, "") and f"SPOUT_MODEL is other/model, but the server at {url} runs {SMALL}" in err
        for name in (SMALL, "alias"):
            assert command("run", "Hi", "--url", url, "--model", name)[:2] == (0, TEXT)


def test_only_run_and_chat_take_the_flag(command):
    assert command("check", "--url", "localhost")[::2] == (
        2,
        "spout: url: is only for `spout run` and `spout chat`, not `spout check`\n",
    )


@pytest.mark.parametrize("arguments", [["run", "-"], ["chat"]])
def test_no_heavy_library_is_imported(url, arguments):
    done = spout(*arguments, stdin=b"Hi\n", variables={"PYTHONPROFILEIMPORTTIME": "1"}, url=url)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.stdout.strip() == TEXT and "aiohttp" in imported
    assert not imported & {"torch", "vllm", "transformers", "numpy", "huggingface_hub", "fastapi", "PIL"}
