"""The parsers outside the routes. Each returns or raises a `SpoutError`, and reads back what was written."""

import asyncio
import base64
import csv
import io
import json
import os
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from yarl import URL

from engine import Request, RequestError, Settings, SetupError
from engine.decoding.tool_calls import ToolCallFilter
from engine.frontends.batch.lines import LineReader
from engine.frontends.cog.key_order import restore_key_order
from engine.frontends.data.exact_json import dump_exact
from engine.frontends.http.replicate.headers import MAX_WAIT_SECONDS, seconds_to_wait
from engine.frontends.http.replicate.submission import Envelope
from engine.frontends.http.replicate.webhooks import Webhooks
from engine.frontends.remote import wire
from engine.prompt.images import load_images
from engine.request.defaults import DEFAULTABLE, JSON_FIELDS, STRING_LISTS, from_text
from engine.request.hosts import is_allowed
from tests.support import bodies
from tests.support.apis import answers
from tests.support.fuzz import json_values, requests, schemas, texts
from tests.support.mutation import cuts, mutated, share, strict_json, values


def joined(*pieces, most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


# Python reads bytes that aren't UTF-8 in a variable or an argument as these surrogates.
typed = values.map(json.dumps) | joined("[", "]", '"', "{", "}", ",", ":", "a", "1", " ", "*", "\udcff", "~", "=")
urls = st.tuples(
    st.sampled_from(["http://", "https://", "HTTP://", "ftp://", "//", ""]),
    joined(
        "a.test", "b.test", "A", ".", "@", ":", "80", "99999", "[", "]", "/", "\\", "#", "?", "%2e", "ß", "xn--", " "
    ),
).map("".join)


@given(st.sampled_from([*Settings.model_fields, *DEFAULTABLE]), typed)
@example("engine_args", "[" * 5000)
@example("cors_origins", '["a",' + "[" * 5000)
@example("cors_origins", "\udcff")
@example("allowed_hosts", "/\udcff")
def test_fuzz_a_variable_is_taken_or_refused_by_name(name, text):
    with patch.dict(os.environ, {f"SPOUT_{name.upper()}": text}):
        try:
            Settings()
        except SetupError as error:
            assert str(error).startswith("SPOUT_")


@given(st.sampled_from(STRING_LISTS), st.lists(texts, max_size=3), st.sampled_from(JSON_FIELDS), schemas, st.booleans())
def test_fuzz_a_value_that_is_typed_as_json_comes_back(list_name, strings, json_name, value, spread):
    indent = 1 if spread else None
    assert from_text(list_name, json.dumps(strings, indent=indent)) == strings
    assert from_text(json_name, json.dumps(value, indent=indent)) == value


@given(urls)
@example("http://[]@/")
@example("http://a.test@b.test/")
@example("http://b.test\\@a.test/")
def test_fuzz_only_a_listed_host_is_allowed(address):
    """It checks only the rule, and sends no request."""
    listed = ["a.test", "*.b.test:80"]
    with suppress(RequestError):
        for url, _ in Webhooks(listed).targets(Envelope(webhook=address)):
            host = url.raw_host.lower()
            assert (host == "a.test" and url.is_default_port()) or (host.endswith(".b.test") and url.port == 80)
            assert is_allowed(URL(str(url), encoded=True), listed) and not is_allowed(url, [])


@given(urls)
@example("http://[]@/")
def test_fuzz_an_image_url_is_refused_when_no_host_is_listed(address):
    with patch("aiohttp.ClientSession.get", side_effect=AssertionError("It was fetched.")):
        assert isinstance(loaded(address), RequestError)


@given(urls)
def test_fuzz_a_servers_address_is_read_the_same_again(address):
    try:
        root = wire.base_url(address)
    except SetupError as error:
        assert str(error).startswith("SPOUT_URL: ")
    else:
        assert wire.base_url(root + "/generate/") == root


def loaded(source):
    try:
        return asyncio.run(load_images([source]))[0]
    except RequestError as error:
        assert error.field == "images"
        return error


@st.composite
def image_files(draw):
    kinds = [("PNG", mode) for mode in ("1", "L", "LA", "P", "RGBA", "I;16")] + [("JPEG", "CMYK"), ("JPEG", "RGB")]
    kind, mode = draw(st.sampled_from([*kinds, ("GIF", "P"), ("BMP", "RGB"), ("WEBP", "RGBA")]))
    size = draw(st.tuples(st.integers(1, 9), st.integers(1, 9)))
    Image.new(mode, size).save(file := io.BytesIO(), kind)
    return file.getvalue(), size


@share(0.5)
@given(image_files(), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]), st.booleans())
def test_fuzz_each_spelling_of_a_data_url_gives_the_files_picture(file, encode, padded):
    data, size = file
    text = encode(data).decode()
    picture = loaded("data:;base64," + (text if padded else text.rstrip("=\n")))
    assert picture == loaded(data) and (picture.image.mode, picture.image.size) == ("RGB", size)


@share(0.5)
@given(image_files(), st.integers(0, 200), st.binary(max_size=2), st.booleans())
def test_fuzz_a_damaged_image_is_read_or_refused(file, at, patch_bytes, cut):
    data = file[0][:at] + patch_bytes + (b"" if cut else file[0][at + len(patch_bytes) :])
    with patch("engine.prompt.images.MAX_IMAGE_PIXELS", 10**5):  # A damaged size could take seconds to decode.
        picture = loaded(data)
    assert isinstance(picture, RequestError) or picture.image.mode == "RGB"


@given(joined("wait", "WAIT", "=", '"', ";", ",", " ", "5", "99", "-", "²", "false", "respond-async"))
def test_fuzz_prefer_gives_a_bounded_wait(header):
    try:
        assert 0 <= seconds_to_wait(header) <= MAX_WAIT_SECONDS
    except RequestError as error:
        assert error.field == "Prefer"


@given(schemas | json_values.filter(lambda value: not isinstance(value, str)))
def test_fuzz_restoring_key_order_changes_nothing_else(value):
    fields = {"tools": value, "response_format": json.dumps(value)}
    restore_key_order(fields)
    assert json.dumps(fields["tools"], sort_keys=True) == json.dumps(value, sort_keys=True)
    assert json.dumps(fields["response_format"]) == json.dumps(value)


@given(st.data(), joined("<call>", "<ca", "<", "[", '{"name"', "{", " ", "\n", "a"), st.booleans())
def test_fuzz_the_tool_call_filter_passes_the_same_text_however_it_is_cut(data, text, has_openings):
    def run(pieces):
        calls = ToolCallFilter(SimpleNamespace(markers=["<call>"], openings=('{"name"', "[{") * has_openings))
        return "".join(map(calls.push, pieces)), *calls.held()

    passed, held, may_hold_calls = run(data.draw(cuts(text)))
    assert (passed, held, may_hold_calls) == run([text])
    assert passed + held == text and "<call>" not in passed


@share(0.5)
@given(st.data(), answers(), st.sampled_from(["\n", "\r\n"]))
def test_fuzz_chunks_come_back_from_events_however_those_are_cut(data, chunks, newline):
    events = (f"data: {json.dumps(chunk.to_json('response'), ensure_ascii=False)}" for chunk in chunks)
    pieces = data.draw(cuts("".join(f": waiting{newline}{event}{newline * 2}" for event in events).encode()))

    async def arriving():
        for piece in pieces:
            yield piece

    async def read():
        response = SimpleNamespace(content=SimpleNamespace(iter_any=arriving))
        return [wire.read_chunk(event) async for event in wire.read_events(response)]

    assert asyncio.run(read()) == [replace(chunk, stop_reason=None) for chunk in chunks]


@given(requests())
def test_fuzz_a_request_reaches_a_server_as_it_was(fields):
    try:
        request = Request(**fields)
    except RequestError:
        return
    body = strict_json(wire.request_body(request))
    assert body.pop("stream") and Request(**body).model_dump() == request.model_dump()


BATCH_LINES = [{"id": 1, "label": {"a": [1]}} | inputs for inputs in bodies.INPUTS] + [
    {"custom_id": "a", "method": "POST", "url": url, "body": body | {"model": "other"}}
    for url, body in (("/v1/chat/completions", bodies.CHATS[0]), ("/v1/completions", bodies.COMPLETIONS[0]))
]


def read_batch(text, name=""):
    reader = LineReader(Settings(served_name="*"), {})
    lines = [reader.read(row) for row in reader.rows(io.StringIO(text, newline=None), name)]
    for line in lines:
        assert bool(line.requests) != bool(line.record)
        assert strict_json(dump_exact([line.record, line.form.carried]))
    return lines


@given(mutated(*BATCH_LINES, names=bodies.REQUEST_NAMES))
@example(BATCH_LINES[-1] | {"custom_id": "\ud800"})
def test_fuzz_a_batch_line_gives_requests_or_an_error_record(line):
    assert len(read_batch(json.dumps(line))) == 1


@given(st.sampled_from(sorted(bodies.REQUEST_NAMES - {"prompt"})), typed)
def test_fuzz_a_batch_cell_gives_a_request_or_an_error_record(name, cell):
    csv.writer(file := io.StringIO()).writerows([["prompt", name], ["Hi", cell]])
    assert len(read_batch(file.getvalue())) == 1


@given(
    joined("", "prompt\n", "prompt,seed\n", "sep=;\n", most=2),
    joined("prompt", ",", ";", "\t", '"', "\n", "\r", "{", "}", "1", "\ufeff", "\0", "\udcff", "sep=", " ", most=14),
    st.sampled_from(["", "in.csv"]),
)
def test_fuzz_any_batch_file_gives_rows_in_order_or_is_refused(header, text, name):
    try:
        numbers = [line.row.line for line in read_batch(header + text, name)]
    except RequestError as error:
        assert error.field == "batch"
    else:
        assert numbers == sorted(set(numbers))
