"""Who may call Cog's real server, and what a call can make it fetch: behind `spout cog`, and alone as in an image."""

import json
import socket
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import httpx
import psutil
import pytest

from engine.frontends.cog.schema import openapi_schema
from engine.frontends.cog.setup import PLATFORM_HOSTS
from tests.support import models
from tests.support.loopback import on_loopback
from tests.support.processes import Server, wait_for

# It has no engine, and so starts at once. It tells what it was given, or with `hold` waits for a cancel.
PREDICTOR = """
import asyncio, json, threading
from types import SimpleNamespace

import cog
from cog import BasePredictor, ConcatenateIterator, Input

from engine.frontends.cog.cancel import on_cancel
from engine.frontends.cog.prediction import set_up


class Predictor(BasePredictor):
    def setup(self) -> None:
        print("Setting up acme/private.")
        self.engine = set_up(self, make_engine=lambda given: SimpleNamespace(defaults={}, settings=given), **SETTINGS)

    @cog.streaming
    async def predict(
        self,
        images: list[cog.Path] | None = Input(default=None),
        files: list[cog.Path] | None = Input(default=None),
        hold: bool = Input(default=False),
    ) -> ConcatenateIterator[str]:
        cancelled = threading.Event()
        on_cancel(cancelled.set)

        def output():
            texts = [open(file).read() for file in files or []]
            yield json.dumps({"images": images, "files": texts, "hosts": self.engine.settings.allowed_hosts})
            if hold and cancelled.wait(5):
                raise asyncio.CancelledError

        return output()
"""
SCRIPTED = "from benchmarks.scripted import scripted_engine\nSETTINGS['make_engine'] = scripted_engine"
KEY = {"Authorization": "Bearer key"}
HI = {"prompt": "Hi", "max_new_tokens": 3}
ENDLESS = {"prompt": "50", "prompt_template": "{prompt}", "max_new_tokens": 100_000}  # At 50 tokens a second.


@contextmanager
def host():
    """Notes each request. It answers /away with a redirect to its `away`, and /flaky at first with 503."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            flaky = self.path == "/flaky" and not server.asked.get(self.path)
            server.asked.setdefault(self.path, []).append(body and json.loads(body))
            self.send_response(503 if flaky else 307 if self.path == "/away" else 200)
            self.send_header("Location", server.away)
            self.end_headers()
            self.wfile.write(b"fetched")

        do_GET = do_PUT = do_POST

        def log_message(self, *_):
            pass

    with on_loopback(Handler) as server:
        server.asked, server.away, server.name = {}, "", f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.name}"
        yield server


@pytest.fixture(scope="module")
def unlisted():
    with host() as server:
        yield server


@pytest.fixture(scope="module")
def listed(unlisted):
    with host() as server:
        server.away = f"{unlisted.url}/redirected"
        yield server


def project(folder, source, **settings):
    (folder / "predict.py").write_text(f"SETTINGS = {{}}\n{source}\nSETTINGS.update({settings!r})\n")
    return folder


@pytest.fixture(scope="module")
def cog(tmp_path_factory, listed):
    """The checkout's predictor on scripted tokens, with no key."""
    source = (models.ROOT / "predict.py").read_text() + SCRIPTED
    folder = project(tmp_path_factory.mktemp("cog"), source, allowed_hosts=[listed.name])
    flags = ("--port", "0", "--public-hosts", "llm.example", "--cors-origins", "https://app.example")
    with Server("cog", *flags, folder=folder) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, listed):
    folder = project(tmp_path_factory.mktemp("keyed"), PREDICTOR, allowed_hosts=[listed.name])
    with Server("cog", "--port", "0", folder=folder, api_key="key") as server:
        server.http.headers.update(KEY)
        yield server


@contextmanager
def image(folder, **settings):
    """Cog's server with one slot, as an image starts it."""
    (project(folder, PREDICTOR) / ".cog").mkdir()
    (folder / ".cog/openapi_schema.json").write_text(json.dumps(openapi_schema(folder / "predict.py")))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {"PORT": str(port), "COG_PREDICT_TYPE_STUB": "predict.py:Predictor", "PATH": f"{sys.prefix}/bin"}
    command = [sys.executable, "-m", "cog.server.http", "--host", "127.0.0.1"]
    options = {"url": f"http://127.0.0.1:{port}", "ready": "Starting coglet server", "variables": variables}
    with Server(command=command, folder=folder, **options, **settings) as server:
        server.wait_for(lambda: server.http.get("/health-check").json()["status"] != "STARTING")
        server.family += server.family[0].children(recursive=True)
        yield server


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with image(tmp_path_factory.mktemp("image")) as server:
        yield server


def test_the_key_guards_all_but_the_health_check(keyed):
    routes = ["POST /predictions", "PUT /predictions/a", "POST /predictions/a/cancel", "POST /trainings"]
    for method, path in map(str.split, [*routes, "POST /shutdown", "GET /", "GET /openapi.json"]):
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            refused = httpx.request(method, keyed.url + path, headers=headers, verify=False, trust_env=False)
            assert refused.status_code == 401 and "API key" in refused.json()["error"]
    health = keyed.http.get("/health-check", headers={"Authorization": "none"})
    assert health.json()["status"] == "READY" and "acme/private" not in health.text
    assert keyed.predict({})["status"] == "succeeded"


def test_cogs_own_port_answers_nobody_else(keyed):
    if "no TCP-MD5" in keyed.log:
        pytest.skip("this kernel can't sign packets")
    (port,) = [one.laddr for one in keyed.family[1].net_connections() if one.status == psutil.CONN_LISTEN]
    assert port.ip.startswith("127.") and port.ip != "127.0.0.1"
    for source in ("127.0.0.1", "127.0.0.2"):
        with pytest.raises(TimeoutError):
            socket.create_connection(port, 0.2, (source, 0))


def test_other_origins_and_names_are_refused(cog):
    for path in ("/shutdown", "/predictions", "/trainings"):
        refused = cog.http.post(path, json={"input": HI}, headers={"Origin": "https://other.example"})
        assert refused.status_code == 403 and "SPOUT_CORS_ORIGINS" in refused.json()["error"]
    refused = cog.http.get("/openapi.json", headers={"Host": "other.example"})
    assert refused.status_code == 403 and "SPOUT_PUBLIC_HOSTS" in refused.json()["error"]
    served = cog.http.post(
        "/predictions", json={"input": HI}, headers={"Host": "llm.example", "Origin": "https://app.example"}
    )
    assert served.json()["status"] == "succeeded"
    assert served.headers["Access-Control-Allow-Origin"] == "https://app.example"


def test_webhooks_go_only_to_listed_hosts(cog, listed, unlisted):
    for method, path in map(
        str.split, ["POST /predictions", "PUT /predictions/a", "POST /trainings", "PUT /trainings/a"]
    ):
        refused = cog.http.request(method, path, json={"input": HI, "webhook": unlisted.url})
        assert refused.status_code == 422 and "SPOUT_ALLOWED_HOSTS" in refused.json()["error"]
    # Cog's parser also takes the fields as an array.
    assert cog.http.post("/predictions", json=["a", HI, {}, unlisted.url]).status_code == 422
    for path in ("/away", "/flaky", "/hook?sig=a%2Fb&c=d+e"):
        body = {"input": HI, "webhook": listed.url + path, "webhook_events_filter": ["completed"]}
        assert cog.http.post("/predictions", json=body | {"output_file_prefix": unlisted.url}).status_code == 200
        assert wait_for(lambda: listed.asked.get(path), 10)[0]["status"] == "succeeded"  # noqa: B023
    cog.wait_for(lambda: len(listed.asked["/flaky"]) == 2 and f"redirects to {unlisted.name}" in cog.log, 10)
    assert not unlisted.asked


def test_files_come_only_from_listed_hosts(keyed, listed, unlisted):
    given = json.loads(
        keyed.predict_text({"files": [f"{listed.url}/a", "data:text/plain,sent"], "images": [unlisted.url]})
    )
    assert (given["files"], given["images"]) == (["fetched", "sent"], [unlisted.url])
    for files in ([unlisted.url], [f"{listed.url}/away"], [__file__], ["data:text/plain,sent", __file__]):
        assert "SPOUT_ALLOWED_HOSTS" in keyed.predict({"files": files})["error"]
    assert not unlisted.asked


def test_an_id_is_not_a_path(keyed, tmp_path):
    assert keyed.http.post("/predictions", json={"id": str(tmp_path / "made")}).json()["error"].startswith("id: ")
    assert keyed.http.put("/predictions/%2E%2E", json={}).json()["error"].startswith("id: ")
    assert keyed.http.put("/predictions/a b", json={}).json()["id"] == "a b" and not list(tmp_path.iterdir())


def test_a_caller_who_leaves_cancels(cog):
    with cog.events("/predictions", {"id": "streaming", "input": ENDLESS}) as events:
        assert next(data for kind, data in events if kind == "output")
    with pytest.raises(httpx.ReadTimeout):
        cog.http.put("/predictions/waiting", json={"input": ENDLESS}, timeout=0.3)
    cog.wait_for(
        lambda: all(f"id={id} route=/predictions status=canceled" in cog.log for id in ("streaming", "waiting")), 10
    )


def test_streams_and_background_predictions_have_their_grace_period(cog, listed):
    """This ends the server, so it is the last to use it."""
    body = {"input": ENDLESS | {"max_new_tokens": 80}, "webhook": f"{listed.url}/last"}
    assert cog.http.post("/predictions", json=body, headers={"Prefer": "respond-async"}).status_code == 202
    with cog.events("/predictions", {"input": ENDLESS | {"max_new_tokens": 40}}) as events:
        next(data for kind, data in events if kind == "output")
        cog.process.terminate()
        wait_for(lambda: cog.http.get("/health-check").status_code == 503, 10)
        assert list(events)[-1][1]["metrics"]["completion_tokens"] == 40
    assert cog.process.wait(20) == 0 and "Traceback" not in cog.log
    assert "succeeded" in [prediction["status"] for prediction in listed.asked["/last"]]
    cog.assert_gone()


def test_an_image_lists_only_the_platforms_hosts(alone, unlisted):
    given = json.loads(alone.predict_text({"files": ["data:text/plain,sent"], "images": [unlisted.url]}))
    assert given == {"images": [unlisted.url], "files": ["sent"], "hosts": PLATFORM_HOSTS}
    assert "SPOUT_ALLOWED_HOSTS" in alone.predict({"files": [unlisted.url]})["error"] and not unlisted.asked


def test_an_image_with_a_key_does_not_start(tmp_path):
    with image(tmp_path, api_key="key") as server:
        health = server.http.get("/health-check").json()
        assert health["status"] == "SETUP_FAILED" and "can't check a key" in health["setup"]["logs"]
        assert server.http.post("/predictions", json={}).status_code == 503


def test_a_cancel_straight_after_the_slots_last_prediction_is_kept(alone):
    """The request and its cancel go in one write, so that the cancel often overtakes the prediction."""
    body = '{"input": {"hold": true}}'
    head = "HTTP/1.1\r\nHost: localhost\r\n"
    fields = f"Prefer: respond-async\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    for number in range(60):
        path = f"/predictions/early-{number}"
        with socket.create_connection(("127.0.0.1", alone.http.base_url.port)) as connection:
            connection.sendall(f"PUT {path} {head}{fields}POST {path}/cancel {head}Connection: close\r\n\r\n".encode())
            assert connection.makefile().read()
        # The only slot is free again once the cancel has worked, and no repeat of it may hit the next prediction.
        free = wait_for(lambda: (reply := alone.http.post("/predictions", json={})).status_code != 409 and reply, 4)
        assert free.json()["status"] == "succeeded"
