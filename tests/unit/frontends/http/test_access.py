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

    def start(**settings):
        engines.append(engine := backend.engine(**settings))
        app = create_app(engine)

        async def call(method, path, headers, host):
            async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"http://{host}") as client:
                return await client.request(method, path, content=HI if method == "POST" else None, headers=headers)

        def send(method, path, headers=None, host="localhost:8000"):
            return engine.submit(call(method, path, headers, host)).result()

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
        assert {path for path in unguarded if not path.startswith("/playground")} == {"/health"}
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
        ("other.example:8000", "http://other.example:8000", 403),  # A name that was pointed at this machine.
    ],
)
def test_without_a_key_the_servers_own_page_may_call(serve, host, origin, status):
    assert serve()("POST", "/generate/", {"Origin": origin}, host).status_code == status


def test_a_page_whose_name_points_here_can_not_list_predictions(serve):
    send, browser = serve(), {"User-Agent": "Mozilla/5.0"}
    callers = [(browser, "other.example:8000"), (browser, "localhost:8000"), ({}, "spout:8000")]
    assert [send("GET", "/replicate/v1/predictions", *caller).status_code for caller in callers] == [403, 200, 200]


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
