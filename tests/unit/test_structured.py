import json

import pytest

from engine import Request, RequestError
from engine.structured import Structure, choose_parser
from tests.support.models import WEATHER, smol_tokenizer


def structure(parser="hermes", **fields):
    return Structure(Request("Hi", **fields), parser, smol_tokenizer())


def test_a_free_call_is_found_by_vllms_parser():
    answer = 'Let me look.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    text, (call,) = structure(tools=[WEATHER]).split(answer)
    assert (text, call.function.name, json.loads(call.function.arguments)) == (
        "Let me look.",
        "weather",
        {"city": "Oslo"},
    )
    assert structure(tools=[WEATHER]).split("Sunny.") == ("Sunny.", ())


def test_any_means_required_unless_a_tool_has_that_name():
    required = structure(tools=[WEATHER], tool_choice="required").schema
    assert structure(tools=[WEATHER], tool_choice="any").schema == required
    named = {"function": WEATHER["function"] | {"name": "any"}}
    assert structure(tools=[named], tool_choice="any").schema == WEATHER["function"]["parameters"]


@pytest.mark.parametrize(
    ("source", "parser"),
    [("[TOOL_CALLS]", "mistral"), ("<tool_call>", "hermes"), ("<|start_header_id|>", "llama3_json"), ("?", None)],
)
def test_the_parser_follows_the_family(source, parser):
    from vllm.tool_parsers import ToolParserManager

    assert choose_parser(source, True, None) == parser
    assert parser in (None, *ToolParserManager.list_registered())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format: needs a JSON Schema"),
        ({"response_format": {"type": "objekt"}}, "response_format: is not a valid JSON Schema"),
        ({"response_format": {"$ref": "other.json"}}, "response_format: .*never fetched"),
        ({"response_format": {"type": "array", "minItems": 10**9}}, "response_format: has minItems past"),
        ({"response_format": {"type": "string", "default": 10**20}}, "response_format: .*64 bits"),
        ({"tool_choice": "required"}, "tool_choice: needs tools"),
        ({"tools": [WEATHER], "tool_choice": "other"}, "tool_choice: .*weather"),
        ({"tools": [WEATHER], "parser": None}, "tool_choice: auto needs SPOUT_TOOL_PARSER"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(RequestError, match=message):
        structure(**fields)
