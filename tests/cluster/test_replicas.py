"""Two real engines behind vllm-router, by the commands of docs/scaling.md."""

import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

import anthropic
import httpx
import openai
import pytest

from engine.frontends.apis.endpoints import ENDPOINTS
from tests.support import models
from tests.support.cluster import ONE_CORE, free_port, ready_replicas
from tests.support.models import CHAT, MIX, SMALL, WEATHER, assert_greedy
from tests.support.processes import READY, Server, wait_for
from tests.support.recipes import recipe

pytestmark = [pytest.mark.cluster, pytest.mark.small_model]

TURN = [{"role": "user", "content": CHAT["prompt"]}]
GREEDY = {"temperature": 0, "max_tokens": CHAT["max_new_tokens"]}
BODIES = {
    "/v1/chat/completions": GREEDY | {"messages": TURN},
    "/v1/responses": {"temperature": 0, "max_output_tokens": CHAT["max_new_tokens"], "input": TURN},
    "/v1/messages": GREEDY | {"messages": TURN},
    "/generate/": CHAT,
}


class Cluster:
    def __init__(self, stack):
        variables, commands = recipe("scaling.md", "Replicas")
        ports = {str(port): str(free_port()) for port in (8000, 8001, 8002)}
        *self._replicas, router = [
            [re.sub(r"800\d", lambda port: ports[port[0]], word) for word in words[1:]] for words in commands
        ]
        self._stack, self._variables, self.key = stack, variables | ONE_CORE, variables["SPOUT_API_KEY"]
        self.replicas = [self._start(words) for words in self._replicas]
        self.router = self._start([*router, "--prometheus-port", str(free_port())], r"Routing at (http://[\d.:]+)")
        self.http, self.url = self.router.http, self.router.url
        self.wait_until_ready(2)

    def _start(self, words, ready=READY):
        server = self._stack.enter_context(Server(*words, ready=ready, variables=self._variables))
        server.http.headers["Authorization"] = f"Bearer {self.key}"
        return server

    def start_again(self, number):
        self.replicas[number] = self._start(self._replicas[number])
        self.wait_until_ready(2)

    def wait_until_ready(self, replicas):
        self.router.wait_for(lambda: ready_replicas(self.router) == replicas)

    def served(self):
        """How many answers each replica has given since it started."""
        return [replica.log.count("finish_reason=") for replica in self.replicas]


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        yield Cluster(stack)


def test_every_route_works_through_the_router_and_needs_the_key(cluster):
    for path, endpoint in ENDPOINTS.items():
        path = path.replace("{model:path}", SMALL)
        body = endpoint.doc.example and endpoint.doc.example | {"max_tokens": 2}
        method = "POST" if body else "GET"
        status = cluster.http.request(method, path, json=body, headers={"Connection": "close"}).status_code
        assert status == 200, path
        for headers in ({}, {"Authorization": "Bearer another"}):
            assert httpx.request(method, cluster.url + path, json=body, headers=headers).status_code == 401, path
    assert cluster.key not in cluster.router.log


def test_the_official_clients_get_the_references_text(cluster):
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=cluster.key, max_retries=0)
    raw = client.chat.completions.with_raw_response.create(model=SMALL, messages=TURN, **GREEDY)
    assert "x-spout-ignored" not in raw.headers
    chunks = client.chat.completions.create(model=SMALL, messages=TURN, stream=True, **GREEDY)
    mix = {"mix_prompt": CHAT["prompt"], "mix_alpha": 1, "prompt": MIX["prompt"]}
    claude = anthropic.Anthropic(base_url=cluster.url, api_key=cluster.key, max_retries=0)
    message = claude.messages.create(model=SMALL, messages=TURN, max_tokens=12, extra_body={"temperature": 0})
    for text in (
        raw.parse().choices[0].message.content,
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
        client.responses.create(model=SMALL, **BODIES["/v1/responses"]).output_text,
        message.content[0].text,
        cluster.http.post("/generate/", json=CHAT | mix).json()["response"],
    ):
        assert_greedy(text, CHAT)


@pytest.mark.parametrize(
    ("path", "field", "extra"),
    [
        ("/v1/chat/completions", "messages", {"max_tokens": 4}),
        ("/v1/chat/completions", "messages", {"max_tokens": 4, "tools": [WEATHER]}),
        ("/v1/responses", "input", {"max_output_tokens": 4}),
        ("/v1/messages", "messages", {"max_tokens": 4}),
    ],
    ids=["chat", "tools", "responses", "messages"],
)
def test_a_chats_turns_stay_on_one_replica(cluster, path, field, extra):
    """Each chat's first turn is put on a chosen replica, by keeping the other one busy."""
    words = random.Random(str(extra))
    for home in (0, 1):
        story = " ".join(words.choices(["river", "stone", "market", "winter", "garden", "letter"], k=400))
        turns = [{"role": "user", "content": story}]
        with busy_on(cluster, 1 - home):
            cluster.http.post(path, json={field: turns} | extra).raise_for_status()
        for number in range(3):
            turns += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": f"And {number}?"}]
            with busy_on(cluster, home):  # By load alone, the turn would now go to the other.
                before = cluster.served()
                usage = cluster.http.post(path, json={field: turns} | extra).json()["usage"]
                details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
                assert (details["cached_tokens"] if details else usage["cache_read_input_tokens"]) > 350
                wait_for(lambda: cluster.served()[home] > before[home])  # noqa: B023


@contextmanager
def busy_on(cluster, number):
    """Hold one stream open through the router, on this replica."""
    with ExitStack() as kept:
        with ExitStack() as others:
            while True:
                stream = cluster.http.stream("POST", "/generate/", json=models.ENDLESS | {"stream": True})
                (opened := ExitStack()).enter_context(stream)
                if cluster.replicas[number].http.get("/").json()["active_requests"]:
                    kept.push(opened)
                    break
                others.push(opened)
        wait_for(lambda: not cluster.replicas[1 - number].http.get("/").json()["active_requests"])
        yield
    wait_for(lambda: not any(one.http.get("/").json()["active_requests"] for one in cluster.replicas))


@contextmanager
def under_load(cluster, paths):
    """Eight callers that never retry. Each outcome is the text, or else "cut" or a status."""
    outcomes, ended = [], threading.Event()

    def call(caller):
        for number in count(caller):
            if ended.is_set():
                return
            outcomes.append(ask(cluster, paths[number // 2 % len(paths)], stream=bool(number % 2)))
            time.sleep(0.2)

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(call, caller) for caller in range(8)]
        try:
            yield outcomes
        finally:
            ended.set()
        for caller in callers:
            caller.result()


def ask(cluster, path, stream):
    with cluster.http.stream("POST", path, json=BODIES[path] | {"stream": stream}) as response:
        if response.status_code != 200:
            return response.status_code
        try:
            body = response.read().decode()
        except httpx.TransportError:
            return "cut" if stream else "lost"
    if not stream:
        return text_in(json.loads(body))
    events = [json.loads(line[5:]) for line in body.splitlines() if line.startswith("data: {")]
    ending = r'"finish_reason": ?"|response\.(incomplete|completed)|message_stop'
    return "".join(map(text_in, events)) if re.search(ending, body) else "cut"


def text_in(data):
    match data:
        case {"choices": [{"message": {"content": text}} | {"delta": {"content": text}}]}:
            return text or ""
        case {"output": [{"content": [{"text": text}]}]} | {"content": [{"text": text}]}:
            return text
        case {"response": str(text)} | {"delta": str(text) | {"text": text}}:
            return text
    return ""


def wait_until_both_serve(cluster):
    before = cluster.served()
    wait_for(lambda: all(now >= then + 4 for now, then in zip(cluster.served(), before, strict=True)), 120)


def test_a_rolling_restart_fails_no_request(cluster):
    with under_load(cluster, list(BODIES)) as outcomes:
        for number, replica in enumerate(cluster.replicas):
            wait_until_both_serve(cluster)
            replica.process.terminate()
            wait_for(lambda: replica.http.get("/health").json() == {"status": "stopping"})  # noqa: B023
            assert replica.process.wait(60) == 0
            cluster.start_again(number)
        wait_until_both_serve(cluster)
    print(len(outcomes), "requests")
    (text,) = set(outcomes)
    assert_greedy(text, CHAT)


def test_a_replica_that_is_killed_loses_only_streams_that_had_begun(cluster):
    with under_load(cluster, list(BODIES)) as outcomes:
        wait_for(lambda: len(outcomes) > 8)
        active = lambda: [replica.http.get("/").json()["active_requests"] for replica in cluster.replicas]  # noqa: E731
        loads = wait_for(lambda: max(now := active()) >= 4 and now)
        cluster.replicas[victim := loads.index(max(loads))].process.kill()
        with ThreadPoolExecutor(len(BODIES)) as pool:  # The router hasn't noticed yet.
            outcomes += pool.map(lambda path: ask(cluster, path, stream=False), BODIES)
        done = len(outcomes)
        wait_for(lambda: len(outcomes) > done + 24)
    print(len(outcomes), "requests, of which", outcomes.count("cut"), "were cut")
    (text,) = set(outcomes) - {"cut"}
    assert_greedy(text, CHAT)
    assert outcomes.count("cut") <= 8
    cluster.start_again(victim)
