"""Nearly valid bodies on every route of the real HTTP app, and as RunPod's jobs, over a scripted engine.

The deployment lists no hosts and no adapters, so no body can make it connect anywhere.
"""

import asyncio
import json
import re
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import RequestError
from engine.backend.protocol import Logprobs
from engine.frontends.apis.calls import read_call
from engine.frontends.runpod.worker import simple_handler, streaming_handler
from engine.request.limits import MAX_CHOICES
from tests.support import bodies
from tests.support.apis import END, TEXT, THOUGHT, deployed, written_call
from tests.support.mutation import mutated, share, strict_json
from tests.support.scripted import Scripted

NAMES_A_FIELD = re.compile(r".*: .", re.DOTALL)
# Where the output is only text, a limit that leaves none is an error too.
NO_ANSWER = "The model was still thinking"


@pytest.fixture(scope="module")
def deployment():
    async def score(_, params, count):
        return [Logprobs(token, -1.0, 2, []) for token in params.sequences[0][1:]]

    with patch.object(Scripted, "prompt_logprobs", score, create=True), deployed(log="off") as deployment:
        yield deployment


def post(deployment, path, body, **headers):
    # httpx's own encoder refuses NaN and lone surrogates.
    return deployment.http.post(path, content=json.dumps(body), headers={"content-type": "application/json"} | headers)


def events_in(response):
    lines = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    return [strict_json(line) for line in lines if line != "[DONE]"]


def check_route(deployment, path, body):
    response = post(deployment, path, body)
    assert response.status_code in (200, 400, 404, 422), response.text
    if response.headers["content-type"].startswith("text/event-stream"):
        assert not any(event.get("error") for event in events_in(response))
    elif error := strict_json(response.text).get("error"):
        assert NAMES_A_FIELD.match(error["message"]) and len(error["message"]) < 1000
    return response


def check_prediction(deployment, body):
    response = post(deployment, "/replicate/v1/predictions", body, prefer="wait")
    assert response.status_code in (201, 422), response.text
    reply = strict_json(response.text)
    if reply["status"] != "succeeded":
        message = reply.get("error") or reply["detail"]
        assert NAMES_A_FIELD.match(message) or message.startswith(NO_ANSWER)
    return reply


def check_job(deployment, job_input):
    async def run():
        engine, job = deployment.engine, {"input": job_input}
        streamed = [part async for part in streaming_handler(engine)(job)]
        return [await simple_handler(engine)(job), *streamed]

    for result in strict_json(json.dumps(asyncio.run(run()))):
        if isinstance(result, dict) and result.get("error"):
            assert NAMES_A_FIELD.match(result["error"]) or result["error"].startswith(NO_ANSWER)


@pytest.mark.parametrize("path", bodies.ROUTES)
def test_fuzz_begins_from_bodies_that_are_served(deployment, path):
    for body in bodies.ROUTES[path][0]:
        response = check_route(deployment, path, body)
        assert response.status_code == 200 or "image" in json.dumps(body), response.text


@pytest.mark.parametrize("path", bodies.ROUTES)
def test_fuzz_a_body_is_answered_or_refused_by_name(deployment, path):
    documents, names = bodies.ROUTES[path]

    @share(0.25)
    @given(mutated(*documents, names=names))
    def check(body):
        check_route(deployment, path, body)

    check()


@pytest.mark.parametrize("stream", [False, True])
def test_fuzz_a_response_that_repeats_a_schema_is_still_json(deployment, stream):
    schema = {"type": "object", "default": {"a": float("inf"), "b": float("nan")}}
    body = {"input": "Hi", "stream": stream, "tools": [{"name": "f", "parameters": schema}], "tool_choice": "none"}
    body["text"] = {"format": {"type": "json_schema", "schema": schema}}
    assert check_route(deployment, "/v1/responses", body).status_code == 200


@pytest.mark.parametrize("n", [0, MAX_CHOICES + 1, 2**63, 10**400], ids=["none", "one too many", "64 bits", "huge"])
@pytest.mark.parametrize("chat", [True, False])
def test_fuzz_n_is_refused_before_anything_is_made_for_each_choice(n, chat):
    """On a route, the fault would fill the machine's memory before the test could fail."""
    with pytest.raises(RequestError, match="^n: times the number of prompts"):
        read_call({"prompt": "Hi", "n": n}, chat, "*", lambda _: False, {})


@share(0.25)
@given(
    mutated(*bodies.PREDICTIONS)
    | mutated(*bodies.INPUTS, names=bodies.REQUEST_NAMES).map(lambda inputs: {"input": inputs})
)
def test_fuzz_a_prediction_succeeds_or_names_its_fault(deployment, body):
    check_prediction(deployment, body)


@share(0.25)
@given(mutated(*bodies.JOBS, names=bodies.REQUEST_NAMES))
def test_fuzz_a_job_is_answered_or_refused_by_name(deployment, job_input):
    check_job(deployment, job_input)


@share(0.15)
@given(
    st.lists(
        st.sampled_from(
            [THOUGHT, written_call("Oslo"), "<tool_call>", "</think>", "<", "🦩", " ", "\n", "a", "\u2028"]
        ),
        max_size=5,
    ),
    st.sampled_from([{}, {"stop": ["a\n"]}, {"max_tokens": 7}, {"tools": [bodies.WEATHER]}]),
)
def test_fuzz_a_streamed_chat_joins_to_the_whole_one(deployment, parts, fields):
    body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
    try:
        deployment.script("".join(parts) + END)
        (whole,) = post(deployment, "/v1/chat/completions", body).json()["choices"]
        events = events_in(post(deployment, "/v1/chat/completions", body | {"stream": True}))
    finally:
        deployment.script(THOUGHT + TEXT + END)
    choices = [choice for event in events for choice in event["choices"]]
    for key in ("content", "reasoning"):
        assert "".join(choice["delta"].get(key) or "" for choice in choices) == (whole["message"].get(key) or "")
    calls = [call["function"] for choice in choices for call in choice["delta"].get("tool_calls") or ()]
    assert calls == [call["function"] for call in whole["message"].get("tool_calls") or ()]
    assert choices[-1]["finish_reason"] == whole["finish_reason"]
