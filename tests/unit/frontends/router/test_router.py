"""`spout router` with the real vllm-router, before a replica on scripted tokens or a stand-in that fails."""

import http.client
import json
import re
import resource
import signal
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import httpx
import psutil
import pytest

from engine.frontends.remote.identity import read_identity
from engine.request.limits import MAX_BODY_BYTES
from tests.support.cluster import BEARER, KEY, SCRIPTED, free_port, replica, router
from tests.support.loopback import on_loopback
from tests.support.processes import SPOUT, Server, spout, wait_for

TURNS = {"messages": [{"role": "user", "content": "0"}], "max_tokens": 30}
SLOWLY = {"messages": [{"role": "user", "content": "20"}], "stream": True}
BODIES = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/generate/", "/generate"), TURNS),
    **dict.fromkeys(("/v1/responses", "/v1/responses/input_tokens"), {"input": "0", "max_output_tokens": 30}),
}
CALLED = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {"b": 1, "a": 2}}}]},
    {"role": "tool", "name": "look", "content": "0"},
]
# vllm-router by itself changes or refuses each of these.
ODD = [
    ("/v1/chat/completions", TURNS),
    ("/v1/chat/completions", TURNS | {"messages": CALLED}),
    ("/v1/chat/completions", TURNS | {"messages": [{"role": "user", "content": {}}]}),
    ("/v1/chat/completions", TURNS | {"logprobs": None, "stream": None, "seed": 1, "never_heard_of": 1}),
    ("/v1/completions", {"prompt": "0", "max_tokens": 3, "json_schema": {}, "logit_bias": []}),
    (
        "/v1/messages",
        TURNS
        | {
            "messages": [
                {"role": role, "content": text}
                for role, text in zip(("user", "assistant", "user"), ("\ud83d", "Yes?", "0"), strict=True)
            ]
        },
    ),
    ("/v1/messages", b"{not JSON"),
    ("/generate/", b""),
]


class StandIn(BaseHTTPRequestHandler):
    """A healthy replica that hangs up on as many POSTs as `server.failures` says."""

    def do_GET(self):
        self.server.seen.append(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "POST" and not self.path.endswith("/render") and self.server.failures:
            self.server.failures -= 1
            return
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    do_POST = do_GET


@pytest.fixture
def stand_in():
    with on_loopback(StandIn) as server:
        server.seen, server.failures, server.url = [], 0, f"http://127.0.0.1:{server.server_port}"
        yield server


class TestWithAReplica:
    @pytest.fixture(scope="class")
    def cluster(self):
        with replica(command=SCRIPTED, shutdown_delay=900, shutdown_grace=900) as one, router([one]) as front:
            yield SimpleNamespace(replica=one, router=front)

    @pytest.mark.parametrize("path", BODIES)
    def test_a_route_takes_the_key_in_either_header_and_no_other(self, cluster, path):
        def status(headers):
            return httpx.post(
                cluster.router.url + path, json=BODIES[path], headers=headers, trust_env=False
            ).status_code

        wrong = [{}, {"Authorization": f"Bearer {KEY}x"}, {"x-api-key": KEY[:-1]}]
        assert list(map(status, [BEARER, {"x-api-key": KEY}, *wrong])) == [200, 200, 401, 401, 401]

    def test_the_key_does_not_let_a_caller_change_the_replicas(self, cluster, stand_in):
        calls = [
            ("POST", f"/add_worker?url={stand_in.url}"),
            ("POST", f"/remove_worker?url={cluster.replica.url}"),
            ("POST", "/workers"),
            ("DELETE", "/workers/" + cluster.replica.url.replace("/", "%2F")),
            *(("GET", f"/v1/models/{up}/{up}/workers") for up in ("..", "%2e%2e")),
            ("GET", "/get_server_info"),
        ]
        for method, path in calls:
            caller = http.client.HTTPConnection(cluster.router.url.removeprefix("http://"))  # It sends a path as it is.
            caller.request(
                method, path, json.dumps({"url": stand_in.url}), BEARER | {"Content-Type": "application/json"}
            )
            assert caller.getresponse().status == 404, path
            caller.close()
        # Nor does it open the router's own ports, to a caller on the same machine.
        listening = [one for one in psutil.Process(cluster.router.process.pid).net_connections() if not one.raddr]
        urls = {f"http://127.0.0.1:{one.laddr.port}/add_worker?url={stand_in.url}" for one in listening}
        assert 401 in {httpx.post(url, headers=BEARER, trust_env=False).status_code for url in urls}
        assert not stand_in.seen and cluster.router.http.get("/readiness").json()["total_workers"] == 1

    def test_a_route_that_needs_one_replica_says_so(self, cluster):
        refused = cluster.router.http.post("/replicate/v1/predictions", json={"input": {"prompt": "0"}})
        assert refused.status_code == 404 and "call a replica" in refused.json()["detail"]

    @pytest.mark.parametrize(("path", "body"), ODD)
    def test_a_body_is_answered_as_the_replica_would(self, cluster, path, body):
        def answer(server):
            got = server.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
            text = re.sub(r'"(id|created|created_at|\w+_time|\w+_seconds)": [^,}]+', "", got.text)
            return got.status_code, got.headers["content-type"], got.headers.get("x-spout-ignored"), text

        assert answer(cluster.router) == answer(cluster.replica)

    def test_a_body_can_be_as_large_as_at_the_replica(self, cluster):
        body = json.dumps(TURNS).encode().ljust(MAX_BODY_BYTES)
        assert [cluster.router.http.post("/generate/", content=one).status_code for one in (body, body + b" ")] == [
            200,
            413,
        ]

    def test_the_envelopes_header_alone_does_not_raise_that_limit(self, cluster):
        body, headers = json.dumps(TURNS).encode().ljust(MAX_BODY_BYTES + 1), {"X-Spout-Route": "POST /generate/"}
        refused = cluster.replica.http.post("/v1/chat/completions", content=body, headers=headers)
        assert "past the limit of 48 MiB" in refused.json()["error"]["message"]

    def test_the_replica_logs_a_request_once_under_its_own_route(self, cluster):
        answer = cluster.router.http.post(
            "/v1/messages", json=TURNS | {"stream": True}, headers={"X-Request-Id": "mine"}
        )
        assert (
            answer.headers["content-type"].startswith("text/event-stream") and answer.headers["x-request-id"] == "mine"
        )
        (line,) = wait_for(lambda: re.findall(".*mine.*", cluster.replica.log))
        assert "/v1/messages" in line

    def test_an_answer_names_its_model(self, cluster):
        (card,) = cluster.router.http.get("/v1/models").json()["data"]
        assert read_identity(cluster.router.http.post("/generate/", json=TURNS).headers) == card["identity"] != {}
        assert cluster.router.http.get(f"/v1/models/{card['id']}").json()["id"] == card["id"]

    @pytest.mark.parametrize("path", ["/v1/chat/completions", "/generate/"])
    def test_a_caller_that_leaves_frees_the_replica(self, cluster, path):
        with cluster.router.http.stream("POST", path, json=SLOWLY | {"max_tokens": 100_000}) as response:
            next(lines := response.iter_lines())
            assert cluster.replica.http.get("/").json()["active_requests"] == 1
            lines.close()
        wait_for(lambda: not cluster.replica.http.get("/").json()["active_requests"])

    @pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
    def test_a_router_that_is_stopped_finishes_its_streams(self, cluster, number):
        with router([cluster.replica]) as front:
            proxies = psutil.Process(front.process.pid).children()
            with front.http.stream("POST", "/v1/chat/completions", json=SLOWLY | {"max_tokens": 30}) as response:
                front.process.send_signal(number)
                assert response.read().endswith(b"data: [DONE]\n\n")
            assert front.process.wait(30) == 0 and "Traceback" not in front.log
            assert proxies and not any(one.is_running() for one in proxies)

    def test_the_health_check_fails_while_requests_are_still_served(self, cluster):
        one, health = cluster.replica, f"{cluster.router.url}/health"
        assert httpx.get(health, trust_env=False).json() == {"status": "ok"}
        one.process.terminate()
        wait_for(lambda: one.http.get("/health").json() == {"status": "stopping"})
        wait_for(lambda: httpx.get(health, trust_env=False).status_code == 503)
        assert one.http.get("/ping").status_code == 503
        assert one.http.post("/generate/", json=TURNS).status_code == 200


def test_a_request_that_a_replica_dropped_is_sent_again_on_every_route(stand_in):
    with router([stand_in]) as front:
        for path, body in BODIES.items():
            stand_in.failures = 1
            assert (front.http.post(path, json=body).status_code, stand_in.failures) == (200, 0), path
        stand_in.failures = 1
        assert (front.http.get("/v1/models").status_code, stand_in.failures) == (200, 0)


def test_the_replicas_render_chats_but_not_images_or_other_calls(stand_in):
    image = {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}
    with router([stand_in]) as front:
        for path, body, renders in (("/v1/messages", TURNS, 1), ("/v1/messages", image, 0), ("/tokenize", TURNS, 0)):
            stand_in.seen.clear()
            front.http.post(path, json=body).raise_for_status()
            assert stand_in.seen.count("/v1/chat/completions/render") == renders


def test_it_sends_nothing_to_the_networks_proxy_and_lifts_the_limit_on_files(stand_in):
    with on_loopback(StandIn) as proxy:
        proxy.seen, proxy.failures = [], 0
        variables = dict.fromkeys(("HTTP_PROXY", "http_proxy"), f"http://127.0.0.1:{proxy.server_port}")
        with router([stand_in], variables=variables, command=["prlimit", "--nofile=256:", *SPOUT]) as front:
            assert front.http.post("/generate/", json=TURNS).status_code == 200 and not proxy.seen
            for process in (main := psutil.Process(front.process.pid), *main.children()):
                soft, hard = process.rlimit(resource.RLIMIT_NOFILE)
                assert soft == hard > 256


def test_without_a_key_only_listed_pages_can_call_it(stand_in):
    listed, other = ({"Origin": f"https://{name}.example"} for name in ("app", "other"))
    with router([stand_in], api_key="", cors_origins=listed["Origin"]) as front:
        del front.http.headers["Authorization"]
        assert front.http.post("/generate/", json=TURNS, headers=other).status_code == 403
        assert front.http.get("/v1/models", headers={"Host": "other.example"}).status_code == 403
        assert "access-control-allow-origin" not in front.http.get("/v1/models", headers=other).headers
        answer = front.http.post("/generate/", json=TURNS, headers=listed)
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, listed["Origin"])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_answers_and_can_be_stopped_while_it_waits_for_replicas(number):
    flags = ["--port", "0", "--prometheus-port", str(free_port()), "--worker-urls", f"http://127.0.0.1:{free_port()}"]
    with Server("router", *flags, ready=r"Routing at (http://[\d.:]+)") as front:
        refused = front.http.post("/v1/messages", json=TURNS)
        assert (refused.status_code, refused.json()["type"], refused.headers["Retry-After"]) == (503, "error", "5")
        assert front.http.get("/health").status_code == 503
        front.process.send_signal(number)
        front.process.wait(30)
        assert "Traceback" not in front.log


@pytest.mark.parametrize(
    ("flags", "key", "cause"),
    [
        (["--worker-urls", "http://127.0.0.1:1"], " \n", "SPOUT_API_KEY: is blank"),
        ([], "key", "--worker-urls"),
        (["--worker-urls", "127.0.0.1:1", "--port", "0"], "key", "vllm-router could not start"),
    ],
)
def test_a_router_that_cannot_work_says_why(flags, key, cause):
    done = spout("router", *flags, api_key=key)
    assert done.returncode == 1 and cause in done.stderr.splitlines()[-1]
