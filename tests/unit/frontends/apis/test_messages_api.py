"""/v1/messages, with Anthropic's own client and types, over a scripted model."""

import asyncio
import base64
import json

import anthropic
import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from hypothesis import given, seed
from pydantic import BaseModel, TypeAdapter

from engine import Chunk, Request, RequestError, Summary
from engine.decoding.generation import Generation
from engine.frontends.apis.anthropic import MESSAGES
from engine.frontends.apis.anthropic.reply import MessageReply
from engine.frontends.apis.calls import read_call
from engine.frontends.apis.chat_adapter import Accepted
from engine.request.limits import MAX_TEXT_BYTES
from engine.request.messages import ToolCall
from engine.runtime.stream import join
from engine.runtime.usage import Usage
from tests.support.apis import (
    END,
    KEY,
    REASONING,
    TEXT,
    THOUGHT,
    answers,
    damaged,
    deployed,
    parse_events,
    written_call,
)
from tests.support.models import SMALL, WEATHER
from tests.support.pictures import disc

PATH = "/v1/messages"
USER = {"role": "user", "content": "Hi"}
CHAT = {"model": SMALL, "messages": [USER]}
HI = CHAT | {"max_tokens": 99}
TOOL = {"name": "weather", "description": "The weather in a city.", "input_schema": WEATHER["function"]["parameters"]}
NO_THINKING = {"thinking": {"type": "disabled"}}
EVENT = TypeAdapter(RawMessageStreamEvent)
CALL = Accepted({}, Request("Hi"), SMALL, Usage(prompt_tokens=7))


def client_of(app, key=KEY):
    return anthropic.Anthropic(base_url=app.url, api_key=key, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def messages(app):
    with client_of(app) as client:
        yield client.messages


def added_up(events):
    """The message that Anthropic's client makes of these events, having checked their order."""
    assert [event["type"] for event in (events[0], *events[-2:])] == ["message_start", "message_delta", "message_stop"]
    assert events[0]["message"]["usage"]["input_tokens"] == events[-2]["usage"]["input_tokens"]
    closed, is_open = 0, False
    for event in events[1:-2]:
        assert (event["index"], is_open) == (closed, event["type"] != "content_block_start")
        is_open = event["type"] != "content_block_stop"
        closed += not is_open
    assert not is_open
    message, buffers = None, {}
    for event in events:
        message = accumulate_event(event=EVENT.validate_python(event), current_snapshot=message, json_bufs=buffers)
    return comparable(message.model_dump(warnings=False))


def comparable(message):
    blocks = Message.model_validate(message).model_dump(exclude_none=True)["content"]
    usage = {name: count for name, count in message["usage"].items() if count is not None}
    return [block | {"id": None} for block in blocks], message["stop_reason"], message["stop_sequence"], usage


def text_block(text):
    return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}


@seed(17)
@given(answers())
def test_events_add_up_to_the_whole_message(chunks):
    reply, answer = MessageReply(CALL), join(chunks)
    events = [*reply.start(), *(event for chunk in chunks for event in reply.push(chunk))]
    whole = MessageReply(CALL).whole(answer)
    assert added_up(events) == comparable(whole)
    expected = [answer.reasoning, answer.text, *(json.loads(call.function.arguments) for call in answer.tool_calls)]
    found = [block.get(block["type"], block.get("input")) for block in whole["content"]]
    assert found == [one for one in expected if one != ""]


def test_create_and_count(app, messages):
    system = [text_block("Be brief."), text_block("Be kind.")]
    message = messages.create(**HI, system=system, metadata={"user_id": "u"})
    thinking, text = message.content
    assert (thinking.thinking, text.text, message.stop_reason, message.model) == (REASONING, TEXT, "end_turn", SMALL)
    assert app.prompt == app.chat_prompt(messages=[{"role": "system", "content": "Be brief.\nBe kind."}, USER])
    counted = messages.count_tokens(**CHAT, system=system).input_tokens
    assert message.usage.input_tokens == counted == len(app.engine.model.backend.calls[-1].sequences[0])


def test_stream(app, messages):
    with messages.stream(**HI, thinking={"type": "enabled", "budget_tokens": 50}) as stream:
        assert "".join(stream.text_stream) == TEXT
        message = stream.get_final_message()
    assert message.content[0].thinking == REASONING and message.content[0].signature
    assert (message.usage.output_tokens_details.thinking_tokens, app.request.max_thinking_tokens) == (5, 50)


def test_the_first_event_has_the_prompts_count_even_after_a_wait(app, monkeypatch):
    run = Generation.run

    async def late(*arguments):
        await asyncio.sleep(0.05)
        return await run(*arguments)

    monkeypatch.setattr(Generation, "run", late)
    assert added_up(app.events(PATH, HI)) == comparable(app.http.post(PATH, json=HI).json())


def test_parse(app, messages):
    class Person(BaseModel):
        name: str

    app.script('{"name": "Ada"}' + END)
    assert messages.parse(**HI, **NO_THINKING, output_format=Person).parsed_output == Person(name="Ada")
    assert app.request.response_format["json_schema"]["schema"]["required"] == ["name"]


def test_a_tool_loop_sends_the_answer_back_whole(app, messages):
    app.script(f"{THOUGHT}Looking.{written_call('Oslo')}{written_call('Paris')}{END}", TEXT + END)
    with messages.stream(**HI, tools=[TOOL]) as stream:
        first = stream.get_final_message()
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    oslo, paris = calls = first.content[2:]
    assert (oslo.input, paris.input, first.stop_reason) == ({"city": "Oslo"}, {"city": "Paris"}, "tool_use")
    results = [
        text_block("Thanks."),
        {"type": "tool_result", "tool_use_id": oslo.id, "content": [text_block("Rain")]},
        {"type": "tool_result", "tool_use_id": paris.id, "content": "No signal", "is_error": True},
    ]
    turns = [USER, first.model_dump(warnings=False), {"role": "user", "content": results}]
    assert messages.create(**HI | {"messages": turns}, tools=[TOOL]).content[0].text == TEXT
    made = [{"id": call.id, "function": {"name": "weather", "arguments": call.input}} for call in calls]
    chat = [
        USER,
        {"role": "assistant", "content": "Looking.", "tool_calls": made, "reasoning": REASONING},
        {"role": "tool", "tool_call_id": oslo.id, "content": "Rain"},
        {"role": "tool", "tool_call_id": paris.id, "content": "Error:\nNo signal"},
        {"role": "user", "content": "Thanks."},
    ]
    assert app.request.messages == Request(messages=chat).messages
    assert app.prompt == app.chat_prompt(messages=chat, tools=[WEATHER])


@pytest.mark.parametrize(
    ("choice", "reply", "parallel"),
    [
        ({"type": "tool", "name": "weather"}, '{"city": "Köln"}', True),
        ({"type": "any"}, '[{"name": "weather", "parameters": {"city": "Köln"}}]', True),
        ({"type": "auto", "disable_parallel_tool_use": True}, written_call("Köln") * 2, False),
    ],
)
def test_tool_choice(app, messages, choice, reply, parallel):
    app.script(reply + END)
    message = messages.create(**HI, **NO_THINKING, tools=[TOOL], tool_choice=choice)
    (call,) = message.content
    assert (call.input, message.stop_reason) == ({"city": "Köln"}, "tool_use")
    assert app.request.parallel_tool_calls == parallel


@pytest.mark.parametrize("arguments", ["[1]", '{"a": NaN}'])
def test_a_call_whose_arguments_are_no_json_object_stays_text(arguments):
    call = ToolCall(function={"name": "f", "arguments": arguments})
    message = Message.model_validate(MessageReply(CALL).whole(Chunk("", Summary("tool_calls", 7, 9, 0, 0, 0), (call,))))
    assert (json.loads(message.content[0].text)["arguments"], message.stop_reason) == (arguments, "end_turn")


def test_a_last_assistant_turn_begins_the_answer(app, messages):
    app.script(" blue." + END)
    fields = NO_THINKING | {"model": SMALL, "messages": [USER, {"role": "assistant", "content": "The sky is"}]}
    message = messages.create(**fields, max_tokens=9)
    assert message.content[0].text == " blue."
    assert app.prompt == app.chat_prompt(messages=[USER], thinking=False) + "The sky is"
    assert messages.count_tokens(**fields).input_tokens == message.usage.input_tokens


def test_an_answer_that_was_cut_off_while_thinking_can_be_sent_back(app, messages):
    cut = messages.create(**HI | {"max_tokens": 4})
    assert ([block.type for block in cut.content], cut.stop_reason) == (["thinking"], "max_tokens")
    assert "still thinking" in cut.warning
    assert app.events(PATH, HI | {"max_tokens": 4})[-2]["delta"]["warning"] == cut.warning
    messages.create(**HI | {"messages": [USER, {"role": "assistant", "content": cut.content}, USER]})
    assert [message.role for message in app.request.messages] == ["user", "user"]


@pytest.mark.parametrize(
    ("reply", "fields", "kinds", "reason", "sequence"),
    [
        (END, {}, [], "end_turn", None),
        (TEXT + END, {"stop_sequences": ["zebra", " has"]}, ["text"], "stop_sequence", " has"),
        (TEXT + END, {"max_tokens": 2}, ["text"], "max_tokens", None),
        ("word " * 5000, {"max_tokens": 9000}, ["text"], "model_context_window_exceeded", None),
        (THOUGHT + TEXT + END, {"thinking": {"display": "omitted"}}, ["thinking", "text"], "end_turn", None),
        (THOUGHT + TEXT + END, {"max_tokens": 0}, [], "max_tokens", None),
    ],
    ids=["empty", "stop", "length", "context", "omitted", "no tokens"],
)
def test_endings(app, reply, fields, kinds, reason, sequence):
    app.script(reply)
    blocks, *ending, _ = whole = comparable(app.http.post(PATH, json=HI | fields).json())
    assert ([block["type"] for block in blocks], ending) == (kinds, [reason, sequence])
    assert added_up(app.events(PATH, HI | fields)) == whole


def with_blocks(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def image_block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def test_images_keep_their_places_and_do_not_count_as_text(app):
    result = {"type": "tool_result", "tool_use_id": "c", "content": [image_block(disc("blue"))]}
    large = image_block(disc("red") + bytes(MAX_TEXT_BYTES))
    request, images = app.images_in(PATH, HI | with_blocks(result, text_block("This:"), large))
    assert [image.getpixel((160, 120)) for image in images] == [(0, 0, 255), (255, 0, 0)]
    assert [part["type"] for part in request.messages[1].content] == ["text", "image_url"]


def test_documents_of_text(app, messages):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy milk."}}
    found = {"type": "search_result", "title": "Shops", "source": "list", "content": [text_block("Open at 8.")]}
    messages.create(**HI | with_blocks(document, found))
    assert app.request.messages[0].content == "Notes\nBuy milk.\nShops\nlist\nOpen at 8."


PREFIXED = {"messages": [USER, {"role": "assistant", "content": "{"}]}
BAD_FORMAT = {"format": {"type": "json_schema", "schema": {"$ref": "x"}}}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"messages": [], "system": "Hi"}, "messages: is empty"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "messages: needs a user's turn"),
        ({"messages": [{"role": "user"}]}, "messages.0.content: is missing"),
        ({"messages": [USER, {"role": "tool", "content": "x"}]}, "messages.1.role: 'tool' is not supported"),
        ({"system": 5}, "system: should be a string or a list"),
        (with_blocks(text_block("a" * (MAX_TEXT_BYTES + 1))), "messages: takes the request past the limit of 4 MiB"),
        (with_blocks({"type": "tool_result"}), "messages.0.content.0.tool_use_id: is missing"),
        (with_blocks({"type": "document", "source": {"type": "base64"}}), "messages.0.content.0.source.type: 'base64'"),
        (with_blocks({"type": "image", "source": {"type": "file"}}), "messages.0.content.0.source.type: 'file'"),
        ({"tools": [{"type": "web_search_20250305"}, TOOL | {"name": "a b"}]}, "tools.1.name: "),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "x"}}, "tool_choice: should be"),
        ({"tools": [TOOL], "tool_choice": {"type": "any"}} | PREFIXED, "messages.1: can't be combined"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens: should be"),
        ({"output_config": BAD_FORMAT}, "output_config.format: has a $ref"),
        ({"max_tokens": -2}, "max_tokens: should be"),
        ({"stop_sequences": [5]}, "stop_sequences.0: "),
        ({"compaction": {"type": "summarize"}}, "compaction: is not supported"),
    ],
)
def test_bad_input_is_named(app, fields, start):
    response = app.http.post(PATH, json=HI | {"stream": True} | fields)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type, error.message[: len(start)]) == (400, "invalid_request_error", start)


def test_no_damaged_body_fails_without_a_field():
    document = {"type": "document", "title": "T", "source": {"type": "content", "content": [image_block(b"x")]}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [document], "is_error": False}
    body = {
        "system": [text_block("Hi")],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [result]},
            {"role": "assistant", "content": "So"},
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "display": "omitted"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
    }
    fields = set()
    for changed in damaged(body):
        try:
            read_call(MESSAGES.to_chat(changed), True, SMALL, lambda _: False, {})
        except RequestError as error:
            fields.add(error.field.partition(".")[0])
    assert fields == body.keys()


def test_unknown_fields_are_named_and_ours_are_served(app):
    hints = {"metadata": {"user_id": "u"}, "service_tier": "auto", "cache_control": {"type": "ephemeral"}, "tools": []}
    assert "X-Spout-Ignored" not in app.http.post(PATH, json=HI | hints).raise_for_status().headers
    ours = {"top_k": 7, "return_token_ids": True, "context_management": {"edits": [{"type": "clear"}]}}
    response = app.http.post(f"{PATH}?beta=true", json=HI | ours)
    assert (response.headers["X-Spout-Ignored"], app.request.top_k) == ("context_management", 7)
    assert app.engine.detokenize(response.json()["prompt_token_ids"]) == app.prompt


def test_an_overflow(messages):
    long = CHAT | with_blocks(text_block("word " * 5000))
    count = messages.count_tokens(**long).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 4095 maximum"):
        messages.create(**long, max_tokens=9, stream=True)


def test_errors_from_outside_the_route_have_its_shape(app):
    with client_of(app, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as raised:
        client.messages.create(**HI)
    bodies = [raised.value.body, app.http.post(f"{PATH}/batches").json(), app.http.post(PATH, content="{").json()]
    kinds = [ErrorResponse.model_validate(body).error.type for body in bodies]
    assert kinds == ["authentication_error", "not_found_error", "invalid_request_error"]


def test_a_failure_in_mid_stream():
    with deployed("plain") as app, client_of(app) as client:
        app.script_without_end("One")
        with client.messages.stream(**HI) as stream:
            assert next(stream.text_stream) == "One"
            app.engine.halt("The core died.")
            with pytest.raises(anthropic.APIStatusError, match="The core died") as raised:
                stream.until_done()
        assert ErrorResponse.model_validate(raised.value.body).error.type == "api_error"


def test_the_deployments_defaults_and_any_name():
    with deployed("plain", system_prompt="Be a pirate.", max_new_tokens=700, served_name="*") as app:
        message = app.http.post(PATH, json=CHAT | {"model": "claude"}).json()
        assert (message["model"], app.request.max_new_tokens, "Be a pirate." in app.prompt) == ("claude", 700, True)
        assert app.http.post(f"{PATH}/count_tokens", json=CHAT).json().items() <= message["usage"].items()
        message = app.http.post(PATH, json=HI | {"system": "Mine.", "thinking": {"type": "adaptive"}}).json()
        assert (message["content"][0]["text"], app.request.max_new_tokens, "pirate" in app.prompt) == (TEXT, 99, False)


def test_runpod():
    with deployed("plain") as app:
        (whole,) = app.on_runpod(PATH, HI)
        assert added_up(parse_events("".join(app.on_runpod(PATH, HI | {"stream": True})))) == comparable(whole)
        app.script_without_end("One")
        parts = app.on_runpod(PATH, HI | {"stream": True}, lambda: app.engine.halt("The core died."))
        assert parts[-1] == {"error": "The core died."}
