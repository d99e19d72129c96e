"""A long run of requests that mix every feature, over every route: ./spout test -m slow -k soak -s"""

import json
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import jsonschema
import pytest

from engine.frontends.apis.endpoints import RENDER_ROUTES
from tests.support.adapters import write_adapter
from tests.support.fine_tunes import fine_tune
from tests.support.models import PERSON, PERSON_FORMAT, SMALL, fetch
from tests.support.pictures import ONE_TILE, VISION, data_url, disc
from tests.support.processes import Server

PASSES, CALLERS = 5, 24
WORDS = ["apple", "river", "stone", "tiger", "cloud", "piano", "lemon", "horse", "glass", "chair", "bread", "snake"]
ROUTES = ["/generate/", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/replicate/v1/predictions"]
ADAPTERS = ["pirate", "poet"]
BANNED = ["the", "is a"]


def draw_case(number, images, adapters):
    """Each case has a word of its own in its prompt and its schema, so another caller's text would show."""
    chance, word = random.Random(number), WORDS[number % len(WORDS)]
    fields = {"prompt": f"Say this: {f'{word} ' * 6}", "temperature": 0, "top_k": 20, "top_p": 1, "max_tokens": 8}
    named = PERSON | {"properties": PERSON["properties"] | {"name": {"const": word}}}
    shapes = [
        {"answer_prefix": f"{word} {word[:2]}", "token_healing": True},
        {"banned_strings": BANNED},
        {"response_format": PERSON_FORMAT | {"json_schema": {"schema": named}}, "max_tokens": 40},
        {"dry_multiplier": 0.8},
        {},
    ]
    features = [
        {"lora": chance.choice(ADAPTERS)} if adapters else {},
        {"prediction": f"{word} " * 6},
        {"mix_prompt": f"Write about a {word}."},
        {"temperature": 0.9, "seed": number},
        {"images": [data_url(disc(chance.choice(["red", "blue"])))]} if images else {},
    ]
    for feature in features:
        fields |= feature if chance.random() < 0.35 else {}
    return fields | shapes[number % len(shapes)]


def body(route, fields, model):
    if "replicate" in route:  # Cog's inputs take an object as JSON text.
        return {"input": {name: json.dumps(one) if isinstance(one, dict) else one for name, one in fields.items()}}
    fields = fields | {"stream": True}
    if route == "/generate/":
        return fields
    turns = [{"role": "user", "content": fields.pop("prompt")}]
    if route == "/v1/responses":
        return {"model": model, "input": turns, "max_output_tokens": fields.pop("max_tokens")} | fields
    return {"model": model, "messages": turns} | fields


def piece_and_end(route, name, data):
    """An event's text, and whether it ends the answer."""
    match route:
        case "/generate/":
            return data["response"], "finish_reason" in data
        case "/v1/chat/completions":
            return data["choices"][0]["delta"].get("content") or "", bool(data["choices"][0]["finish_reason"])
        case "/v1/responses":
            text = data["delta"] if name == "response.output_text.delta" else ""
            return text, name in ("response.completed", "response.incomplete")
    return data.get("delta", {}).get("text", ""), name == "message_stop"


def answer(server, route, sent):
    if "replicate" in route:
        prediction = server.http.post(route, json=sent, headers={"Prefer": "wait"}).json()
        while prediction["status"] in ("starting", "processing"):
            time.sleep(0.2)
            prediction = server.http.get(f"{route}/{prediction['id']}").json()
        assert prediction["status"] == "succeeded", prediction
        return "".join(prediction["output"] or [])
    with server.events(route, sent) as events:
        pieces, ends = zip(*(piece_and_end(route, *event) for event in events), strict=True)
    assert ends == (False,) * (len(ends) - 1) + (True,)
    return "".join(pieces)


def leave(server, route, sent, seconds):
    if "replicate" in route:
        started = server.http.post(route, json=sent).json()
        time.sleep(seconds)
        assert server.http.post(f"{route}/{started['id']}/cancel").json()["status"] in ("canceled", "succeeded")
        return
    request = server.http.build_request("POST", route, json=sent, timeout=seconds)
    with suppress(httpx.TimeoutException), closing(server.http.send(request, stream=True)) as response:
        next(response.iter_lines())


@pytest.mark.slow
@pytest.mark.small_model
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("kind", "requests"), [("text", 2000), ("images", 1000), ("merged", 500), ("quantised", 500)])
def test_soak(kind, requests, tmp_path):
    model, settings = VISION if kind == "images" else SMALL, {}
    if kind in ("merged", "quantised"):
        model = fine_tune(kind, tmp_path)
    else:
        targets = {"target_modules": r".*(text_model|^model)\.layers.*\.(q_proj|v_proj|down_proj)", "strength": 0.05}
        loras = {
            name: str(write_adapter(tmp_path / name, seed, fetch(model), model, **targets))
            for seed, name in enumerate(ADAPTERS)
        }
        settings["loras"] = json.dumps(loras)
    if kind == "images":
        settings["engine_args"] = json.dumps({"mm_processor_kwargs": ONE_TILE})
    cases = [draw_case(number, kind == "images", "loras" in settings) for number in range(60)]
    with Server("serve", "--port", "0", model=model, **settings) as server:
        alone = [answer(server, ROUTES[0], body(ROUTES[0], fields, model)) for fields in cases]
        assert len(set(alone)) > len(cases) / 2
        for fields, text in zip(cases, alone, strict=True):
            assert not any(banned in text.lower() for banned in fields.get("banned_strings", ()))
            if "response_format" in fields:
                jsonschema.validate(json.loads(text), fields["response_format"]["json_schema"]["schema"])

        def call(number):
            chance = random.Random(number)
            route, case, fate = chance.choice(ROUTES), chance.randrange(len(cases)), chance.random()
            if fate < 0.1:
                refusal = server.http.post(route, json=body(route, cases[case] | {"top_p": 2}, model))
                assert refusal.status_code in (400, 422) and "top_p" in refusal.text
                return "refused"
            if fate < 0.3:
                leave(server, route, body(route, cases[case], model), chance.uniform(0.05, 1))
                return "cancelled"
            if fate < 0.5 and f"{route}/render" in RENDER_ROUTES:  # As vllm-router asks before it routes.
                assert server.http.post(f"{route}/render", json=body(route, cases[case], model)).json()["token_ids"]
                assert server.http.get("/ping").status_code == 200
            assert answer(server, route, body(route, cases[case], model)) == alone[case], (route, case)
            return route

        began, outcomes, memory, size = time.monotonic(), Counter(), [], requests // PASSES
        with ThreadPoolExecutor(CALLERS) as callers:
            for start in range(0, requests, size):
                outcomes.update(callers.map(call, range(start, start + size)))
                server.wait_until_idle()
                memory.append(round(sum(process.memory_full_info().pss for process in server.family) / 1e6))
        print(f"\n{dict(outcomes)} in {time.monotonic() - began:.0f} s; MB after each {size}: {memory}")
        assert outcomes.keys() == {*ROUTES, "cancelled", "refused"}
        assert server.http.get("/").json()["active_requests"] == 0
        assert max(memory) < 1.05 * memory[0]
        assert re.search(r"spec_decode_num_accepted_tokens_total\S* [1-9]", server.http.get("/metrics").text)
        assert "Traceback" not in server.log
        server.family += server.family[0].children(recursive=True)
        server.process.terminate()
        assert server.process.wait(20) == 0
        server.assert_gone()
