"""The API key and the origins of pages, on the real app over a scripted engine."""

import re

import httpx
import pytest

from engine import Settings, SetupError
from engine.frontends.http.app import create_app
from tests.support.models import SMALL
from tests.support.thinking import scripted

KEY = {"Authorization": "Bearer key"}
LISTED, OTHER = "https://app.example", "https://other.example"
HI = '{"prompt": "Hi"}'


@pytest.fixture
def serve():
    engines = []
    backend = scripted("plain", "Hello<|im_end|>")

    def start(on_loopback=True, **settings):
        engines.append(engine := backend.engine(**settings))
        app = create_app(engine, on_loopback)

        async def call(method, path, headers, host, address, body):
            transport = httpx.ASGITransport(app, client=(address, 1))
            async with httpx.AsyncClient(transport=transport, base_url=f"http://{host}") as client:
                return await client.request(method, path, headers=headers, **body if method == "POST" else {})

        def send(method, path, headers=None, host="localhost:8000", address="127.0.0.1", **body):
            return engine.submit(call(method, path, headers, host, address, body or {"content": HI})).result()

        send.app, send.calls = app, backend.calls
        return send

    yield start
    for engine in engines:
        engine.close()


def every_route(app):
    """Each method and path, with an x for each parameter."""
    listed = {(method.upper(), path) for path, methods in app.openapi()["paths"].items() for method in methods}
    table = {(method, route.path) for route in app.routes for method in getattr(route, "methods", ())}
    return sorted((method, re.sub(r"\{.*?}", "x", path)) for method, path in listed | table)


def test_the_key_guards_every_route(serve):
    send = serve(api_key="key")
    routes = every_route(send.app)
    assert {"/v1/responses", "/v1/messages", "/replicate/v1/predictions"} <= {path for _, path in routes}
    for headers in ({}, {"Authorization": "Bearer wrong", "x-api-key": "wrong"}):
        unguarded = {path for method, path in routes if send(method, path, headers).status_code != 401}
        assert {path for path in unguarded if not path.startswith("/playground")} == {"/health", "/ping"}
        assert not any(SMALL in send("GET", path).text for path in unguarded)
    assert not send.calls


@pytest.mark.parametrize("headers", [KEY, {"Authorization": "Token key"}, {"x-api-key": "key"}])
def test_each_clients_way_to_send_the_key(serve, headers):
    assert serve(api_key="key")("POST", "/generate/", headers).status_code == 200


def test_a_refusal_has_its_apis_shape(serve):
    send = serve(api_key="key")
    assert send("POST", "/v1/responses").json()["error"]["type"] == "authentication_error"
    assert send("POST", "/v1/messages").json()["type"] == "error"
    assert "API key" in send("GET", "/replicate/v1/predictions").json()["detail"]


def test_a_browser_at_the_root_is_sent_to_the_playground(serve):
    send = serve(api_key="key")
    assert send("GET", "/", {"Accept": "text/html,*/*"}).headers["Location"] == "playground"
    assert (send("GET", "/").status_code, send("GET", "/", KEY).json()["model"]) == (401, SMALL)


@pytest.mark.parametrize("origin", [OTHER, "null", "http://localhost:3000"])
def test_without_a_key_another_origin_starts_nothing(serve, origin):
    send = serve(cors_origins=[LISTED])
    headers = {"Origin": origin, "Content-Type": "text/plain"}
    for method, path in every_route(send.app):
        if method not in ("GET", "HEAD"):
            refused = send(method, path, headers)
            assert refused.status_code == 403 and "SPOUT_CORS_ORIGINS" in refused.text
    assert not send.calls and "Access-Control-Allow-Origin" not in send("GET", "/", headers).headers


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("localhost:8000", "http://localhost:8000", 200),
        ("192.0.2.7:8000", "http://192.0.2.7:8000", 200),
        ("[::1]:8000", "http://[::1]:8000", 200),
        ("localhost:8000", "vscode-webview://abc", 200),
        ("llm.example", "https://llm.example", 200),
        ("other.example:8000", "http://other.example:8000", 403),  # A name that was pointed at this machine.
    ],
)
def test_without_a_key_the_servers_own_page_may_call(serve, host, origin, status):
    send = serve(on_loopback=False, public_hosts="llm.example")
    assert send("POST", "/generate/", {"Origin": origin}, host).status_code == status


def test_without_a_key_loopback_answers_only_to_its_own_and_listed_names(serve):
    send = serve(public_hosts="LLM.example:443, *.tunnel.example", cors_origins=[LISTED])
    for method, path in every_route(send.app):
        refused = send(method, path, {"User-Agent": "curl/8"}, "other.example:8000")
        assert refused.status_code == 403 and (method == "HEAD" or "SPOUT_PUBLIC_HOSTS" in refused.text)
    ours = ["localhost", "a.localhost:1", "127.0.0.2:8000", "[::1]", "llm.example", "a.tunnel.example", "app.example"]
    others = ["localhost.other.example", "127.0.0.1.other.example", "notlocalhost", "0.0.0.0:8000", "tunnel.example"]
    assert [host for host in ours + others if send("GET", "/", host=host).status_code == 200] == ours


def test_with_a_key_or_beyond_loopback_any_name_is_served(serve):
    for send in (serve(api_key="key"), serve(on_loopback=False)):
        for method, path in (("GET", "/health"), ("POST", "/generate/"), ("GET", "/replicate/v1/predictions")):
            assert send(method, path, KEY, "spout.default.svc:8000").status_code == 200


@pytest.mark.parametrize("token", [{}, {"Authorization": "Bearer none"}])
def test_without_a_key_callers_see_only_their_own_predictions_files_and_secret(serve, token):
    send = serve(on_loopback=False)
    send("POST", "/replicate/v1/predictions", token, json={"input": {"prompt": "Hi"}})
    send("POST", "/replicate/v1/files", token, files={"content": b"x"})

    def seen(*caller):
        predictions, files, secret = (
            send("GET", f"/replicate/v1/{path}", *caller).json()
            for path in ("predictions", "files", "webhooks/default/secret")
        )
        return len(predictions["results"]), len(files["results"]), secret["key"]

    *counts, secret = seen(token)
    assert counts == [1, 1] and seen(token, "127.0.0.1:8000", "192.0.2.7" if token else "127.0.0.1") == (1, 1, secret)
    rebound = (token, "other.example:8000")  # A page whose name was pointed at this machine.
    for stranger in (({"Authorization": "Bearer other"},), ({}, "localhost:8000", "192.0.2.7"), rebound):
        *counts, theirs = seen(*stranger)
        assert counts == [0, 0] and theirs != secret


@pytest.mark.parametrize("key", [None, "key"])
def test_a_listed_origin_gets_preflights_answers_and_errors(serve, key):
    send = serve(cors_origins="HTTPS://App.example:443/", api_key=key)
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-api-key"}
    preflight = send("OPTIONS", "/v1/messages", {"Origin": LISTED} | asking)
    assert (preflight.status_code, preflight.headers["Access-Control-Allow-Headers"]) == (
        200,
        "authorization,x-api-key",
    )
    assert "Access-Control-Allow-Origin" not in send("OPTIONS", "/v1/messages", {"Origin": OTHER} | asking).headers
    for path, headers, status in [
        ("/generate/", KEY, 200),
        ("/detokenize", KEY, 400),
        ("/none", {}, 401 if key else 404),
    ]:
        reply = send("POST", path, {"Origin": LISTED} | headers)
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (status, LISTED)
        assert "X-Request-Id" in reply.headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/chat", "https://*.example"])
def test_what_is_no_origin_is_refused(origin):
    with pytest.raises(SetupError, match="SPOUT_CORS_ORIGINS: .* should be . or an origin"):
        Settings(cors_origins=origin)
