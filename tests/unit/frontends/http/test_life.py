"""What a load balancer sees as `spout serve` starts and stops, on scripted tokens."""

import asyncio
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest
import uvloop

from engine.frontends.http.starting import answering_probes
from engine.frontends.listening import bind, url_of, with_copies
from tests.support.cluster import SCRIPTED, replica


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


def test_a_burst_of_callers_is_accepted_in_few_turns_of_the_loop():
    async def turns(stack):
        listener, accepted, count = bind("127.0.0.1", 0, None), [], 0
        protocol = type(
            "Closing", (asyncio.Protocol,), {"connection_made": lambda _, one: accepted.append(one.close())}
        )
        for one in with_copies(listener):
            stack.callback((await asyncio.get_running_loop().create_server(protocol, sock=one)).close)
        for _ in range(64):
            stack.enter_context(socket.create_connection(listener.getsockname()))
        while len(accepted) < 64:
            count += 1
            await asyncio.sleep(0)
        stack.close()
        return count

    assert uvloop.run(turns(ExitStack())) < 16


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
