"""What a load balancer sees as `spout serve` starts and stops, and `spout router` before it, on scripted tokens."""

import signal
import socket
import subprocess
import sys

import httpx
import pytest

from engine.frontends.http.starting import answering_probes
from engine.frontends.listening import bind, url_of
from engine.frontends.remote.identity import read_identity
from tests.support.cluster import BEARER, SCRIPTED, replica, router
from tests.support.processes import spout, wait_for

TURNS = {"messages": [{"role": "user", "content": "0"}], "max_tokens": 30}


def test_a_server_that_is_loading_says_so_in_each_apis_shape_and_then_hands_its_port_over():
    with bind("127.0.0.1", 0, None) as listener, httpx.Client(base_url=url_of(listener), trust_env=False) as http:
        with answering_probes(listener), socket.create_connection(listener.getsockname()):  # A silent caller.
            assert (http.get("/ping?x=1").status_code, http.head("/health").status_code) == (204, 503)
            assert http.get("/health").json() == {"status": "starting"}
            refused = http.post("/v1/messages", content=b"x" * 2**22)
            assert (refused.status_code, refused.json()["type"], refused.headers["Retry-After"]) == (503, "error", "5")
            assert "still loading" in http.post("/generate/").json()["error"]["message"]
        with pytest.raises(httpx.ReadTimeout):
            http.get("/ping", timeout=0.1)


def test_a_forked_core_does_not_keep_the_port_open():
    program = """
import os, socket
from engine.frontends.listening import bind
listener = bind("127.0.0.1", 0, None)
address, (forked, tell), (ended, held) = listener.getsockname(), os.pipe(), os.pipe()
if not os.fork():
    os.close(held), os.write(tell, b"."), os.read(ended, 1), os._exit(0)
os.read(forked, 1), listener.close()
print(socket.socket().connect_ex(address) != 0)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


@pytest.mark.parametrize(("number", "probed"), [(signal.SIGINT, True), (signal.SIGTERM, False)])
def test_there_is_no_delay_where_no_load_balancer_needs_it(number, probed):
    with replica(command=SCRIPTED, shutdown_delay=900, shutdown_grace=900) as server:
        assert server.http.get("/ping" if probed else "/").status_code == 200
        server.process.send_signal(number)
        assert server.process.wait(60) == 0


class TestBehindTheRouter:
    @pytest.fixture(scope="class")
    def cluster(self):
        with replica(command=SCRIPTED, shutdown_delay=900, shutdown_grace=900) as one, router([one]) as front:
            yield one, front

    @pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/generate/", "/add_worker?url=x"])
    def test_no_route_is_open_without_the_key(self, cluster, path):
        for headers in ({}, {"Authorization": BEARER["Authorization"] + "x"}):
            assert httpx.post(cluster[1].url + path, json=TURNS, headers=headers, trust_env=False).status_code == 401

    def test_a_chat_is_answered_as_the_replica_would(self, cluster):
        direct, routed = (server.http.post("/v1/chat/completions", json=TURNS) for server in cluster)
        assert routed.json()["choices"] == direct.json()["choices"] and "x-spout-ignored" not in routed.headers
        assert "/render" not in cluster[0].log and "/tokenize" not in cluster[0].log

    def test_an_answer_names_its_model(self, cluster):
        (card,) = cluster[1].http.get("/v1/models").json()["data"]
        assert read_identity(cluster[1].http.post("/generate/", json=TURNS).headers) == card["identity"] != {}

    def test_the_health_check_fails_while_requests_are_still_served(self, cluster):
        one, front = cluster
        one.process.terminate()
        wait_for(lambda: one.http.get("/health").json() == {"status": "stopping"})
        wait_for(lambda: front.http.get("/readiness").status_code == 503)
        assert one.http.get("/ping").status_code == 503
        assert one.http.post("/generate/", json=TURNS).status_code == 200


@pytest.mark.parametrize(
    ("flags", "key", "cause"),
    [
        (["--worker-urls", "http://127.0.0.1:1"], "", "Set SPOUT_API_KEY"),
        (["--worker-urls", "http://127.0.0.1:1"], " \n", "SPOUT_API_KEY: is blank"),
        ([], "key", "--worker-urls"),
        (["--worker-urls", "127.0.0.1:1", "--port", "0"], "key", "vllm-router could not start"),
    ],
)
def test_a_router_that_cannot_work_says_why(flags, key, cause):
    done = spout("router", *flags, api_key=key)
    assert done.returncode == 1 and cause in done.stderr.splitlines()[-1]
