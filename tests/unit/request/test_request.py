from functools import reduce

import pytest

from engine import Request, RequestError
from tests.support.models import WEATHER


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": ""}, "prompt: is empty"),
        ({"prompt": 5}, "prompt: "),
        ({"temperature": float("nan")}, "temperature: .*finite"),
        ({"temperature": -1}, "temperature: .* 0"),
        ({"top_p": 0}, "top_p: .*greater than 0"),
        ({"max_tokens": 0}, "max_tokens: .* 1"),
        ({"max_new_tokens": True}, "max_new_tokens: should be a number"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens: is 5, above max_new_tokens of 4"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "max_tokens: differs from max_new_tokens"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_completion_tokens: differs from max_tokens"),
        ({"seed": 2**63}, "seed: "),
        ({"max_length": 5}, "max_length: is not a request field"),
        ({"prompt_template": "Hello"}, "prompt_template: .*the prompt would be lost"),
        ({"prompt_template": "{prompt}", "system_prompt": "S"}, "system_prompt: would be lost"),
        ({"prompt_template": "{prompt}", "messages": [{"role": "user", "content": "a"}]}, "messages: can't be"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role: "),
        ({"messages": [{"role": "user"}]}, "messages.0: needs content"),
        ({"mix_alpha": 1}, "mix_alpha: needs mix_prompt"),
        ({"tools": [WEATHER], "token_healing": True}, "token_healing: can't be combined with tools"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex: can't be combined"),
        ({"response_format": {"type": "json_object"}, "tools": [WEATHER], "regex": "a"}, "regex: can't be combined"),
        ({"prompt": "é" * (2 * 2**20 + 1)}, "prompt: .*4 MiB"),
        ({"messages": [{"role": "user", "content": ""}] * 10_001}, "messages: .*10,000"),
        ({"stop": ["a"] * 65}, "stop: .*64"),
        ({"stop": ["a" * 1025]}, "stop.0: .*1024"),
        ({"stop": [""]}, "stop.0: "),
        ({"response_format": reduce(lambda inner, _: {"a": inner}, range(65), 1)}, "response_format: .*64 levels"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_refusals_name_the_field_and_the_limit(fields, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        Request(**{"prompt": "Hi"} | fields)


def test_tools_and_a_response_format_go_together():
    request = Request("Hi", tools=[WEATHER], response_format={"type": "json_object"})
    assert request.offers_tools and request.wants_json


def test_aliases():
    assert Request("Hi", max_tokens=2, max_new_tokens=2, max_completion_tokens=2.0).max_new_tokens == 2
    assert Request("Hi", stop_sequences="a,\n, b").stop == ["a", "\n", " b"]
    assert Request("Hi", stop_sequences=["a,b"]).stop == Request("Hi", stop="a,b", stop_sequences="").stop == ["a,b"]
    assert Request("Hi", stop="a", stop_sequences="a").stop == ["a"]


def test_the_size_to_tokenise_includes_tools_and_calls():
    call = {"function": {"name": "f", "arguments": "x" * 1000}}
    tool = {"function": {"name": "f", "description": "x" * 1000}}
    assert Request(messages=[{"role": "assistant", "tool_calls": [call]}], tools=[tool]).characters > 2000


def test_none_is_the_default():
    assert Request("Hi", temperature=None, stop=None) == Request("Hi")


def test_content_parts_are_joined():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert Request(messages=[{"role": "user", "content": parts}]).messages[0].content == "a\nb"
