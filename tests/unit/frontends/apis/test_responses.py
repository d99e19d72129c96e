"""/v1/responses, with OpenAI's own client and types, over a scripted model."""

import json
from contextlib import nullcontext

import openai
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from engine import Request, RequestError
from engine.frontends.apis.calls import read_call
from engine.frontends.apis.chat_adapter import Accepted
from engine.frontends.apis.responses import RESPONSES
from engine.frontends.apis.responses.reply import ResponseReply
from engine.request.limits import MAX_TEXT_BYTES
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
from tests.support.pictures import data_url, disc
from tests.support.processes import wait_for

PATH = "/v1/responses"
HI = {"model": SMALL, "input": "Hi"}
TOOL = {"type": "function"} | WEATHER["function"]
EVENT = TypeAdapter(ResponseStreamEvent)


def client_of(app):
    return openai.OpenAI(base_url=f"{app.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True)


@pytest.fixture
def responses(app):
    with client_of(app) as client:
        yield client.responses


def added_up(events):
    """The last event's response, having checked that the events before it build exactly its output."""
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    created, in_progress, *middle, last = json.loads(json.dumps(events))
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["id"], created["response"]["output"]) == (last["response"]["id"], [])
    output = []
    for event in middle:
        subject, step = event["type"].split(".")[1:]
        if (subject, step) == ("output_item", "added"):
            assert all(item["status"] != "in_progress" for item in output)
            output.append(event["item"])
        item = output[-1]
        assert (event["output_index"], event.get("item_id", item["id"])) == (len(output) - 1, item["id"])
        parts = item.get("summary" if "summary_index" in event else "content")
        if subject == "output_item":
            item["status"] = event["item"]["status"]
            assert item == event["item"]
        elif step == "added":
            parts.append(event["part"])
        elif "part" in event:
            assert parts == [event["part"]]
        else:
            holder, key = (item, "arguments") if parts is None else (parts[0], "text")
            if step == "delta":
                assert event["delta"] or event["logprobs"]
                holder[key] += event["delta"]
                holder.get("logprobs", []).extend(event.get("logprobs", ()))
            else:
                assert (holder[key], holder.get("logprobs")) == (event[key], event.get("logprobs"))
    assert last["type"] == f"response.{last['response']['status']}" and last["response"]["output"] == output
    return last["response"]


def without_ids(response):
    output = [item | {"id": None, "call_id": None} for item in response["output"]]
    return response | {"id": None, "created_at": None, "completed_at": None, "output": output}


@seed(17)
@given(answers(), st.sampled_from([None, "auto"]))
def test_events_add_up_to_the_whole_response(chunks, summary):
    call = Accepted({"reasoning": {"summary": summary}}, Request("Hi"), SMALL, Usage())
    reply, answer = ResponseReply(call), join(chunks)
    events = [*reply.start(), *(event for chunk in chunks for event in reply.push(chunk))]
    whole = ResponseReply(call).whole(answer)
    assert without_ids(added_up(events)) == without_ids(whole)
    parsed = Response.model_validate(whole)
    thoughts = [item.summary if summary else item.content for item in parsed.output if item.type == "reasoning"]
    calls = [(item.call_id, item.arguments) for item in parsed.output if item.type == "function_call"]
    assert (parsed.output_text, "".join(parts[0].text for parts in thoughts)) == (answer.text, answer.reasoning)
    assert calls == [(call.id, call.function.arguments) for call in answer.tool_calls]


def test_create(app, responses):
    response = responses.create(**HI, instructions="Be brief.", metadata={"a": "b"}, store=True, temperature=0.5)
    reasoning, message = response.output
    assert (reasoning.content[0].text, response.output_text, message.status) == (REASONING, TEXT, "completed")
    assert (response.status, response.instructions, response.metadata) == ("completed", "Be brief.", {"a": "b"})
    assert (response.temperature, response.max_output_tokens, response.store) == (0.5, None, False)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert app.prompt == app.chat_prompt(messages=chat)
    counted = responses.input_tokens.count(**HI, instructions="Be brief.").input_tokens
    assert response.usage.input_tokens == counted == len(app.engine.model.backend.calls[-1].sequences[0])
    assert response.usage.output_tokens_details.reasoning_tokens == 5


def test_stream(app, responses):
    with responses.stream(**HI, reasoning={"effort": "low", "summary": "auto"}) as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == TEXT
    assert (response.output[0].summary[0].text, response.output_text) == (REASONING, TEXT)
    assert response.reasoning.effort == app.request.chat_template_kwargs["reasoning_effort"] == "low"


def test_parse(app, responses):
    class Person(BaseModel):
        name: str

    app.script('{"name": "Ada"}' + END)
    response = responses.parse(**HI, text_format=Person, reasoning={"effort": "none"})
    assert (response.output_parsed, response.text.format.name) == (Person(name="Ada"), "Person")
    assert app.request.response_format["json_schema"]["schema"]["required"] == ["name"]
    assert app.request.thinking is False


def test_a_tool_loop_sends_the_answer_back_whole(app, responses):
    app.script(f"{THOUGHT}Looking.{written_call('Oslo')}{written_call('Paris')}{END}", TEXT + END)
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}]
    with responses.stream(model=SMALL, input=items, tools=[TOOL]) as stream:
        first = stream.get_final_response()
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    calls = first.output[2:]
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Paris"}]
    outputs = ["Rain", [{"type": "input_text", "text": "Sun"}]]
    items += [item.model_dump(warnings=False) for item in first.output]
    items += [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, outputs, strict=True)
    ]
    assert responses.create(model=SMALL, input=items, tools=[TOOL]).output_text == TEXT
    made = [{"id": call.call_id, "function": {"name": "weather", "arguments": call.arguments}} for call in calls]
    chat = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "Looking.", "tool_calls": made, "reasoning": REASONING},
        {"role": "tool", "tool_call_id": calls[0].call_id, "content": "Rain"},
        {"role": "tool", "tool_call_id": calls[1].call_id, "content": "Sun"},
    ]
    assert app.request.messages == Request(messages=chat).messages
    assert app.prompt == app.chat_prompt(messages=chat, tools=[WEATHER])


def test_tool_choice(app, responses):
    fields = HI | {"tools": [TOOL, {"type": "function", "name": "clock"}], "reasoning": {"effort": "none"}}
    app.script('{"city": "Köln"}' + END)
    response = responses.create(**fields, tool_choice={"type": "function", "name": "weather"})
    (call,) = response.output
    assert (call.arguments, response.status, response.tool_choice.name) == ('{"city": "Köln"}', "completed", "weather")
    app.script('[{"name": "clock", "parameters": {}}]' + END)
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]}
    assert responses.create(**fields, tool_choice=allowed).output[0].name == "clock"
    assert (app.request.tool_choice, [tool.function.name for tool in app.request.tools]) == ("required", ["clock"])


@pytest.mark.parametrize(
    ("reply", "fields", "kinds", "status"),
    [
        (THOUGHT + TEXT + END, {}, ["reasoning", "message"], "completed"),
        (END, {}, ["message"], "completed"),
        (TEXT + END, {"max_output_tokens": 2}, ["message"], "incomplete"),
        (THOUGHT + TEXT + END, {"max_output_tokens": 4}, ["reasoning"], "incomplete"),
        (THOUGHT + TEXT + END, {"max_output_tokens": 4, "include_reasoning": False}, [], "incomplete"),
        (written_call("Oslo") + END, {"tools": [TOOL]}, ["function_call"], "completed"),
    ],
)
def test_endings(app, reply, fields, kinds, status):
    app.script(reply)
    whole = app.http.post(PATH, json=HI | fields).json()
    assert without_ids(added_up(app.events(PATH, HI | fields))) == without_ids(whole)
    response = Response.model_validate(whole)
    assert ([item.type for item in response.output], response.status) == (kinds, status)
    assert whole["incomplete_details"] == ({"reason": "max_output_tokens"} if status == "incomplete" else None)
    assert ("still thinking" in whole.get("warning", "")) == (fields.get("max_output_tokens") == 4)


def test_logprobs_and_token_ids(app):
    app.script(TEXT + END)
    body = HI | {"include": ["message.output_text.logprobs"], "return_token_ids": True}
    for response in (app.http.post(PATH, json=body).json(), added_up(app.events(PATH, body))):
        logprobs = Response.model_validate(response).output[0].content[0].logprobs
        assert b"".join(bytes(entry.bytes) for entry in logprobs).decode() == TEXT + END
        assert app.engine.detokenize(response["prompt_token_ids"] + response["token_ids"]) == app.prompt + TEXT + END


def test_images_keep_their_places_and_do_not_count_as_text(app):
    large = {"type": "input_image", "image_url": data_url(disc("red") + bytes(MAX_TEXT_BYTES)), "detail": "auto"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "This:"}, large]},
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [large | {"image_url": data_url(disc("blue"))}]},
    ]
    request, images = app.images_in(PATH, {"input": items})
    assert [image.getpixel((160, 120)) for image in images] == [(255, 0, 0), (0, 0, 255)]
    assert [part["type"] for part in request.messages[0].content] == ["text", "image_url"]


def with_part(**part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1", "input": None}, "previous_response_id", "nothing is stored"),
        ({"conversation": {"id": "c"}}, "conversation", "nothing is stored"),
        ({"background": True}, "background", "nothing is stored"),
        ({"prompt": {"id": "p"}}, "prompt", "no prompt is stored"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0.id", "nothing is stored"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "messages", "in input"),
        ({"input": [], "instructions": "Hi"}, "input", "is empty"),
        ({"input": 5}, "input", "a string or a list"),
        ({"input": "a" * (MAX_TEXT_BYTES + 1)}, "input", "4 MiB"),
        ({"input": [{"role": "user", "content": "a"}] * 10_001}, "input", "10,000"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input.0.role", "user or assistant"),
        ({"input": [{"type": "web_search_call"}]}, "input.0.type", "'web_search_call' is not supported"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input.0.call_id", "is missing"),
        (with_part(type="input_file", file_data="x"), "input.0.content.0.type", "'input_file' is not supported"),
        (with_part(type="input_image", file_id="f"), "input.0.content.0.file_id", "data URL"),
        ({"tools": [{"type": "web_search"}, TOOL | {"name": "a b"}]}, "tools.1.name", "pattern"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [{"name": "x"}]}}, "tool_choice.tools.0", "not in tools"),
        ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "x"}}}}, "text.format", "another document"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"n": 2}, "n", "one answer"),
    ],
)
def test_bad_input_is_named(app, fields, param, words):
    response = app.http.post(PATH, json=HI | {"stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and words in error["message"]


def test_no_damaged_body_fails_without_a_field():
    call = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
    body = {
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
            call,
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "Sun"}]},
        ],
        "tools": [TOOL],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": {}}},
        "reasoning": {"effort": "low"},
        "instructions": "Hi",
        "include": ["x"],
        "truncation": "auto",
    }
    fields = set()
    for changed in damaged(body):
        try:
            read_call(RESPONSES.to_chat(changed), True, SMALL, lambda _: False, {})
        except RequestError as error:
            fields.add(error.field.partition(".")[0])
    assert fields - {"messages"} == body.keys() - {"reasoning", "include"}  # `answer` renames the first to input.


def test_unknown_fields_are_named_and_ours_are_served(app):
    hints = {"store": False, "user": "u", "prompt_cache_key": "k", "max_tool_calls": 3, "background": False}
    hints |= {"include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}, "previous_response_id": None}
    assert "X-Spout-Ignored" not in app.http.post(PATH, json=HI | hints).raise_for_status().headers
    response = app.http.post(PATH, json=HI | {"typical_p": 0.9, "min_p": 0.1, "stream": True})
    assert (response.headers["X-Spout-Ignored"], app.request.min_p) == ("typical_p", 0.1)


def test_an_overflow(app, responses):
    items = [{"role": "user", "content": "word " * 5000}, {"role": "user", "content": "Hi"}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096") as raised:
        responses.create(model=SMALL, input=items)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
    with pytest.raises(openai.APIError, match="maximum context length is 4096") as raised:
        list(responses.create(model=SMALL, input=items, stream=True))
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
    last = app.events(PATH, {"input": items})[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    assert responses.create(model=SMALL, input=items, truncation="auto").output_text == TEXT


def test_nothing_is_stored(responses):
    with pytest.raises(openai.NotFoundError, match="stores none"):
        responses.retrieve(responses.create(**HI).id)


def test_a_caller_that_leaves_frees_the_engine(app, responses):
    app.script_without_end("One")
    with responses.stream(**HI) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
        assert app.engine.active_requests == 1
    wait_for(lambda: not app.engine.active_requests, 10)


def test_a_failure_in_mid_stream():
    with deployed("plain") as app, client_of(app) as client:
        app.script_without_end("One")
        body = HI | {"stream": True}
        with app.http.stream("POST", PATH, json=body) as raw, client.responses.stream(**HI) as stream:
            next(event for event in stream if event.type == "response.output_text.delta")
            app.engine.halt("The core died.")
            with pytest.raises(openai.APIError, match="The core died"):
                list(stream)
            *_, error, failed = map(EVENT.validate_python, parse_events(raw.read().decode()))
        assert error.message == failed.response.error.message == "The core died."
        assert (failed.type, failed.response.output_text) == ("response.failed", "One")
        assert failed.response.output[0].status == "incomplete"
        assert app.http.post(PATH, json=body).status_code == 503


def test_the_deployments_defaults_name_and_adapters(monkeypatch):
    with deployed("plain", system_prompt="Be a pirate.", temperature=0.2, served_name="mine") as app:
        response = app.http.post(PATH, json={"input": "Hi"}).json()
        assert (response["model"], response["temperature"], "Be a pirate." in app.prompt) == ("mine", 0.2, True)
        monkeypatch.setattr(app.engine.model.adapters, "offers", "poet".__eq__)
        monkeypatch.setattr(app.engine.model.adapters, "use", lambda _: nullcontext())
        response = app.http.post(PATH, json={"input": "Hi", "instructions": "Mine.", "model": "poet"}).json()
        assert (response["model"], app.request.lora, "pirate" in app.prompt) == ("poet", "poet", False)


def test_runpod(app):
    (whole,) = app.on_runpod(PATH, HI)
    streamed = added_up(parse_events("".join(app.on_runpod(PATH, HI | {"stream": True}))))
    assert without_ids(streamed) == without_ids(whole) and Response.model_validate(whole).output_text == TEXT
    assert app.on_runpod(PATH, {}) == [{"error": "input: is empty"}]
