"""A chat completion as vllm-router rewrites it. tests/unit/frontends/http/test_life.py has the real router."""

import pytest

from engine.frontends.apis.calls import read_call
from tests.support.apis import CHAT, HELLO, RESPONSES, with_functions

ROUTED = {"logprobs": False, "no_stop_trim": False, "ignore_eos": False, "continue_final_message": False}
ROUTED |= {"skip_special_tokens": True, "separate_reasoning": True, "stream_reasoning": True}
ROUTED |= {"return_hidden_states": False, "include_reasoning": True}
SCHEMAS = {"open": {"type": "object"}, "closed": {"type": "object", "additionalProperties": False}}


def read(body, **defaults):
    return read_call(body, True, "model", lambda _: False, defaults)


def test_what_the_router_adds_overrides_no_default_and_what_the_caller_set_stays():
    call = read(HELLO[CHAT] | ROUTED | {"ignore_eos": True}, skip_special_tokens=False)
    assert (call.requests[0].skip_special_tokens, call.requests[0].ignore_eos, call.ignored) == (False, True, [])
    assert read(HELLO[CHAT] | {"skip_special_tokens": True}, skip_special_tokens=False).requests[0].skip_special_tokens


@pytest.mark.parametrize(("added", "strict"), [(ROUTED, [False, True]), ({}, [False, False])])
def test_a_closed_schema_is_strict_only_behind_the_router(added, strict):
    (request,) = read(with_functions(CHAT, SCHEMAS) | added).requests
    assert [bool(tool.function.strict) for tool in request.tools] == strict


@pytest.mark.parametrize("path", [CHAT, RESPONSES, "/v1/completions"])
def test_render_gives_the_ids_that_the_model_gets(plain, path):
    body = with_functions(path, SCHEMAS) if path in HELLO else {"prompt": "Once"}
    rendered = plain.http.post(f"{path}/render", json=body | {"stream": True}).json()
    plain.http.post(path, json=body).raise_for_status()
    assert rendered == {"token_ids": list(plain.backend.calls[-1].sequences[0])}
