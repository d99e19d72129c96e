"""A long run of mixed requests: ./spout test -m slow -k soak -s"""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import pytest

from tests.support.models import PERSON, PERSON_FORMAT, RAW
from tests.support.processes import Server

REQUESTS, WARM_UP, CALLERS = 2000, 400, 24
WORDS = ["apple", "river", "stone", "tiger", "cloud", "piano", "lemon", "horse", "glass", "chair", "bread", "snake"]
KINDS = ["plain"] * 5 + ["healed"] * 2 + ["mixed", "json", "invalid"]


def body(kind, word):
    """Each word gets another greedy answer, so another caller's text would show."""
    plain = RAW | {"prompt": f" {word}" * 12, "temperature": 0, "max_new_tokens": 6, "stream": True}
    named = PERSON | {"properties": PERSON["properties"] | {"name": {"const": word}}}
    return (
        plain
        | {
            "plain": {},
            "healed": {"prompt": plain["prompt"] + " ", "token_healing": True},
            "mixed": {"mix_prompt": f" {word}" * 16},
            "json": {"response_format": PERSON_FORMAT | {"json_schema": {"schema": named}}, "max_new_tokens": 30},
            "invalid": {"top_p": 0},
        }[kind]
    )


def call(server, alone, number):
    chance = random.Random(number)
    kind, word, leaves = chance.choice(KINDS), chance.choice(WORDS), chance.random() < 0.2
    if kind == "invalid":
        assert server.http.post("/generate/", json=body(kind, word)).status_code == 422
        return "refused"
    if leaves:
        try:
            with server.http.stream(
                "POST", "/generate/", json=body(kind, word), timeout=chance.uniform(0.05, 1)
            ) as sent:
                next(sent.iter_lines())
        except httpx.TimeoutException:
            pass
        return "cancelled"
    with server.events("/generate/", body(kind, word)) as events:
        chunks = [data for _, data in events]
    text = "".join(chunk["response"] for chunk in chunks)
    assert ["finish_reason" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    if kind == "json":
        jsonschema.validate(json.loads(text), PERSON)
    assert text == alone[kind, word]
    return kind


@pytest.mark.slow
@pytest.mark.small_model
@pytest.mark.timeout(3600)
def test_soak():
    with Server("serve", "--port", "0") as server, ThreadPoolExecutor(CALLERS) as callers:
        alone = {
            (kind, word): server.http.post("/generate/", json=body(kind, word) | {"stream": False}).json()["response"]
            for kind in set(KINDS) - {"invalid"}
            for word in WORDS
        }
        began, outcomes, memory = time.monotonic(), Counter(), []
        for start in range(0, REQUESTS, WARM_UP):
            outcomes.update(callers.map(lambda number: call(server, alone, number), range(start, start + WARM_UP)))
            server.wait_until_idle()
            memory.append(round(sum(process.memory_full_info().pss for process in server.family) / 1e6))
        print(f"\n{dict(outcomes)} in {time.monotonic() - began:.0f} s; MB after each {WARM_UP}: {memory}")
        assert outcomes.keys() == {*KINDS, "cancelled", "refused"} - {"invalid"}
        assert server.http.get("/").json()["active_requests"] == 0
        assert max(memory) < 1.05 * memory[0]
        assert "Traceback" not in server.log
