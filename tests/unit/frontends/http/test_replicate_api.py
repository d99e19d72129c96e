"""Replicate's API through its official Python client, on the real HTTP app over a scripted engine."""

import asyncio
import io
import json
import logging
import socket
import sys
import threading
from contextlib import ExitStack, aclosing, contextmanager
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import httpx
import pytest
import replicate
import uvicorn
from replicate.exceptions import ModelError, ReplicateError

from engine.frontends.cog import schema as cog_schema
from engine.frontends.http.app import create_app
from engine.frontends.http.replicate import api, events, files, headers, runner, store, webhooks
from tests.support.loopback import on_loopback
from tests.support.models import ROOT, SMALL
from tests.support.pictures import data_url, disc
from tests.support.processes import run, wait_for
from tests.support.scripted import current_request
from tests.support.thinking import scripted

KEY = "test-key"
TEXT = "data: one\n\n  two 🔦\nevent: done\n"
HI = {"prompt": "Hi"}
HELD = {"prompt": "Hold"}  # Its answer pauses after three tokens, until the test releases it.
WAIT = {"Prefer": "wait"}


@contextmanager
def serving(reply=TEXT, **settings):
    with ExitStack() as stack:
        backend = scripted("plain", reply + "<|im_end|>")
        script, released = backend.tokens, threading.Event()

        async def tokens(params):
            async with aclosing(script(params)) as steps:
                for _ in range(3):
                    if step := await anext(steps, None):
                        yield step
                while current_request.get().prompt == HELD["prompt"] and not released.is_set():
                    await asyncio.sleep(0.005)
                async for step in steps:
                    yield step

        backend.tokens = tokens
        engine = stack.enter_context(backend.engine(api_key=KEY, **settings))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(create_app(engine), log_config=None, lifespan="off", ws="none"))
        stack.callback(engine.submit(server.serve([listener])).result, 10)
        stack.callback(vars(server).update, should_exit=True, force_exit=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/replicate"
        http = httpx.Client(base_url=f"{url}/v1", headers={"Authorization": f"Bearer {KEY}"}, trust_env=False)
        client = replicate.Client(KEY, base_url=url, trust_env=False)
        client.poll_interval = 0.01
        yield SimpleNamespace(
            engine=engine, backend=backend, url=url, http=stack.enter_context(http), client=client, released=released
        )


@pytest.fixture(scope="module")
def receiver():
    """Takes webhooks. `replies` has the statuses and locations that a path answers with before it answers 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            server.received.setdefault(self.path, []).append((dict(self.headers), body))
            status, location = (server.replies.get(self.path) or [(200, "")]).pop(0)
            self.send_response(status)
            self.send_header("Location", location)
            self.end_headers()

        def log_message(self, *_):
            pass

    with on_loopback(Handler) as server:
        server.received, server.replies, server.host = {}, {}, f"127.0.0.1:{server.server_port}"
        server.bodies = lambda path: [json.loads(body) for _, body in server.received.get(path, [])]
        yield server


@pytest.fixture
def app(receiver):
    with serving(allowed_hosts=[receiver.host], max_concurrency=1, max_queue=1, log="json") as app:
        yield app


def create(app, inputs=HI, headers=None, **more):
    return app.http.post("/predictions", json={"input": inputs} | more, headers=headers)


def held(app, **options):
    """A prediction that has written some of its answer."""
    prediction = app.client.predictions.create(model="a/b", input=HELD, **options)
    wait_for(lambda: prediction.reload() or prediction.output)
    return prediction


def parse_events(text):
    blocks = [[line.partition(": ") for line in block.split("\n")] for block in text.split("\n\n")[:-1]]
    return [(lines[0][2], lines[1][2], "\n".join(line[2] for line in lines[2:])) for lines in blocks if lines[0][0]]


def test_the_clients_ways_to_run(app):
    client = app.client
    for name in ("any/model", "any/model:v1"):
        assert "".join(client.run(name, input=HI)) == "".join(client.run(name, input=HI, wait=False)) == TEXT
        assert "".join(map(str, client.stream(name, input=HI))) == TEXT

    async def in_async_code():
        output = await client.async_run("any/model", input=HI)
        items = [item async for item in await client.async_run("any/model:v1", input=HI, wait=False)]
        streamed = [str(event) async for event in await client.async_stream("any/model", input=HI)]
        return ["".join(texts) for texts in (output, items, streamed)]

    assert asyncio.run(in_async_code()) == [TEXT] * 3


def test_any_name_is_served_and_given_back(app):
    create, latest = app.client.predictions.create, app.client.models.get("a/b").latest_version
    made = [
        create(version="v1", input=HI, wait=True),
        create(version="a/b:v2", input=HI, wait=True),
        create(model="c/d", input=HI),
    ]
    made[-1].wait()
    made.append(app.client.deployments.predictions.create("e/f", input=HI, wait=True))
    made.append(app.client.deployments.get("g/h").predictions.create(input=HI, wait=True))
    names = [(SMALL, "v1"), ("a/b", "v2"), ("c/d", latest.id), ("e/f", latest.id), ("g/h", latest.id)]
    assert [(one.model, one.version) for one in made] == names
    assert all("".join(one.output) == TEXT and one == app.client.predictions.get(one.id) for one in made)
    assert list(app.client.models.get("a/b").versions.list()) == [latest]
    assert made[0].created_at <= made[0].started_at <= made[0].completed_at


def test_the_schema_is_that_of_predict_py(app):
    served = app.client.models.get("a/b").versions.get("v1").openapi_schema["components"]["schemas"]
    assert served == cog_schema.openapi_schema(ROOT / "predict.py")["components"]["schemas"]
    defaults = {name: schema["default"] for name, schema in served["Input"]["properties"].items()}
    filled_in = app.client.predictions.create("v", defaults | HI | {"max_tokens": 2}, wait=True)
    assert filled_in.metrics["output_token_count"] == 2


def test_it_imports_without_cog():
    code = "import sys; sys.modules.update(cog=None, coglet=None); import engine.frontends.http.replicate.routes as r"
    assert run(sys.executable, "-c", f"{code}; print(r.PREFIX)", cwd=ROOT) == "/replicate/v1\n"


def test_the_deployments_defaults():
    with serving(temperature=0.2, system_prompt="Be a pirate.") as app:
        for given, expected in (({}, 0.2), ({"temperature": None}, 0.2), ({"temperature": 0.8}, 0.8)):
            app.client.run("a/b", input=HI | given)
            request = app.backend.calls[-1].request
            assert (request.temperature, request.system_prompt) == (expected, "Be a pirate.")
        schema = app.client.models.get("a/b").latest_version.openapi_schema
        assert schema["components"]["schemas"]["Input"]["properties"]["temperature"]["default"] == 0.2


def test_metrics_and_openais_json(app):
    metrics = create(app, HI | {"logprobs": 0, "max_new_tokens": 4.0}, WAIT).json()["metrics"]
    assert metrics["output_token_count"] == len(metrics["logprobs"]) == 4 and metrics["finish_reason"] == "length"
    assert 0 < metrics["predict_time"] <= metrics["total_time"]
    (whole,) = app.client.run("a/b", input={"messages": [{"role": "user", "content": "Hi"}], "stream": False})
    assert json.loads(whole)["choices"][0]["message"]["content"] == TEXT


@pytest.mark.parametrize(("reply", "streamed"), [("", ""), ("a\r\nb\rc\u2028d\x0ce", "a\nb\nc\nd\ne")])
def test_an_empty_answer_and_rare_line_breaks(reply, streamed):
    with serving(reply) as app:
        assert "".join(app.client.run("a/b", input=HI)) == reply
        assert "".join(map(str, app.client.stream("a/b", input=HI))) == streamed


def test_what_the_schema_forbids_gets_422(app):
    for body, message in (
        ({"input": "Hi"}, "input: should be an object"),
        ({"input": HI | {"temperature": 3}}, "temperature: should be at most 2"),
        ({"input": HI | {"min_tokens": False}}, "min_tokens: should be of type integer"),
        ({"input": HI | {"stop": [1]}}, "stop: should be of type array of strings or string"),
        ({"input": HI | {"images": [1]}}, "images.0: should be of type string"),
        ({"input": HI | {"image": "data:image/png;base64,AAAA"}}, "image: is not an input"),
        ({"input": HI | {"top_p": float("nan")}}, "input: has NaN"),
        ({"input": {"prompt": "\ud800"}}, "prompt: is not valid Unicode"),
        ({"input": HI, "version": 1}, "version: should be a valid string"),
        ({"input": HI, "webhook_events_filter": ["end"]}, "webhook_events_filter.0: should be 'start'"),
        ({"input": HI, "webhook": "nowhere"}, "webhook: is at an address that is not a valid"),
    ):
        response = app.http.post("/predictions", content=json.dumps(body))
        assert response.status_code == response.json()["status"] == 422, message
        assert response.json()["detail"].startswith(message)
    assert not app.client.predictions.list().results


def test_other_bad_input_fails_the_prediction(app):
    for inputs, message in (({"top_p": 0}, "top_p: should be greater"), ({"prompt": "word " * 5000}, "prompt: ")):
        with pytest.raises(ModelError, match=message):
            app.client.run("a/b", input=HI | inputs)
        with pytest.raises(RuntimeError, match=message):
            list(app.client.stream("a/b", input=HI | inputs))


def test_unknown_inputs_are_ignored_by_name(app):
    response = create(app, HI | {"max_length": 1, "debug": False}, WAIT, colour="red")
    assert response.headers["X-Spout-Ignored"] == "max_length, colour" and "".join(response.json()["output"]) == TEXT


def test_a_wait_that_runs_out_loses_no_output(app, monkeypatch):
    monkeypatch.setattr(headers, "MAX_WAIT_SECONDS", 0.1)
    output = app.client.run("a/b:v1", input=HELD)
    app.released.set()
    assert "".join(output) == TEXT
    assert create(app, headers={"Prefer": 'respond-async, Wait="5"'}).json()["status"] == "succeeded"
    assert create(app, headers={"Prefer": "wait=soon"}).json()["detail"].startswith("Prefer: ")


def test_leaving_a_wait_cancels(app):
    with pytest.raises(httpx.ReadTimeout):
        app.http.post("/predictions", json={"input": HELD}, headers=WAIT, timeout=0.3)
    wait_for(lambda: app.client.predictions.list()[0].status == "canceled" and not app.engine.busy, 5)


def test_late_and_reconnecting_readers_get_everything_once(app, monkeypatch):
    monkeypatch.setattr(events, "HEARTBEAT_SECONDS", 0.1)
    url, text = held(app).urls["stream"], ""
    with app.http.stream("GET", url) as response:
        for part in response.iter_text():
            if ": waiting" in (text := text + part):
                break
    first = parse_events(text)
    with app.http.stream("GET", url, headers={"Last-Event-ID": first[-1][1]}) as response:
        app.released.set()
        rest = parse_events(response.read().decode())
    *output, done = first + rest
    assert "".join(data for _, _, data in output) == TEXT and (done[0], done[2]) == ("done", "{}")
    assert parse_events(app.http.get(url).text) == first + rest
    statuses = [app.http.get(url, headers={"Last-Event-ID": id}).status_code for id in (done[1], "999", "x")]
    assert statuses == [204, 422, 422]


def test_only_a_streams_own_token_stands_in_for_the_key(app):
    one, other = (create(app, headers=WAIT).json()["urls"] for _ in range(2))
    path, token = one["stream"].split("?")
    del app.http.headers["Authorization"]
    assert parse_events(app.http.get(one["stream"]).text)[-1][0] == "done"
    for url in (path, f"{path}?token=é", f"{other['get']}/stream?{token}", f"{one['get']}?{token}", "/files"):
        assert app.http.get(url).status_code == 401
    assert app.http.post(f"{one['cancel']}?{token}").status_code == create(app).status_code == 401


def test_the_queue_is_bounded_and_a_cancel_frees_it(app):
    running, waiting = held(app), app.client.predictions.create("v", HI)
    full = create(app)
    assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
    assert app.client.predictions.get(waiting.id).status == "starting"
    for prediction in (waiting, running):
        prediction.cancel()
        assert prediction.status == "canceled"
    assert json.loads(list(running.stream())[-1].data) == {"reason": "canceled"} and TEXT.startswith(running.output[0])
    wait_for(lambda: not app.backend.running and not app.engine.busy, 5)
    assert app.client.predictions.cancel(create(app, headers=WAIT).json()["id"]).status == "succeeded"


def test_running_inputs_are_bounded_in_bytes(app, monkeypatch):
    monkeypatch.setattr(runner, "MAX_RUNNING_BYTES", 30_000)
    large = {"cache_salt": "x" * 10_000}
    assert [create(app, HELD | large).status_code for _ in range(2)] == [201, 429]


def test_a_dead_engine_fails_predictions_and_takes_no_more(app):
    prediction = held(app)
    app.engine.halt("It died.")
    prediction.wait()
    assert (prediction.status, prediction.error, create(app).status_code) == ("failed", "It died.", 503)


@pytest.mark.parametrize(("bound", "value"), [("MAX_COUNT", 2), ("MAX_BYTES", 25_000)])
def test_the_oldest_predictions_that_were_read_go(app, monkeypatch, bound, value):
    monkeypatch.setattr(store, bound, value)
    ids = [create(app, HI | {"cache_salt": "x" * 10_000}, WAIT).json()["id"] for _ in range(3)]
    assert [one.id for one in app.client.predictions.list()] == [ids[2], ids[1]]
    with pytest.raises(ReplicateError, match="names no prediction") as raised:
        app.client.predictions.get(ids[0])
    assert raised.value.status == 404


def ended(app, inputs=HI, **more):
    """The URL of a prediction that has ended, and that nobody has read."""
    url = create(app, inputs, **more).json()["urls"]["get"]
    wait_for(lambda: app.client.predictions.list()[0].completed_at, 5)
    return url


@pytest.mark.parametrize(("bound", "value"), [("MAX_HELD", 2), ("MAX_BYTES", 25_000)])
def test_unread_predictions_stay_and_later_ones_get_429(app, monkeypatch, bound, value):
    monkeypatch.setattr(store, "MAX_COUNT", 1)
    monkeypatch.setattr(store, bound, value)
    large = HI | {"cache_salt": "x" * 10_000}
    first = ended(app, large)
    assert [create(app, large, WAIT).status_code for _ in range(3)] == [201] * 3
    second, full = ended(app, large), create(app, large)
    assert full.status_code == 429 and "unread" in full.json()["detail"]
    assert "".join(app.http.get(first).json()["output"]) == TEXT
    assert create(app, large, WAIT).status_code == 201 and app.http.get(second).status_code == 200


def test_each_way_to_get_a_result_makes_room(app, receiver, monkeypatch):
    monkeypatch.setattr(store, "MAX_HELD", 1)

    def leave_a_wait():
        with pytest.raises(httpx.ReadTimeout):
            app.http.post("/predictions", json={"input": HELD}, headers=WAIT, timeout=0.2)
        wait_for(lambda: app.client.predictions.list()[0].status == "canceled", 5)

    for way in (
        lambda: app.client.run("a/b", input=HI, wait=False),
        lambda: list(app.client.stream("a/b", input=HI)),
        lambda: held(app).cancel(),
        lambda: ended(app, webhook=f"http://{receiver.host}/room"),
        lambda: ended(app, webhook=f"http://{receiver.host}/room", webhook_events_filter=["output"]),
        leave_a_wait,
    ):
        way()
        wait_for(lambda: create(app, headers=WAIT).status_code == 201, 5)


def test_a_webhook_is_not_dropped_to_make_room(app, receiver, monkeypatch):
    monkeypatch.setattr(store, "MAX_COUNT", 1)
    monkeypatch.setattr(webhooks, "RETRY_SECONDS", [0.5])
    receiver.replies |= {"/late": [(503, "")], "/never": [(503, "")] * 2}
    create(app, headers=WAIT, webhook_completed=f"http://{receiver.host}/late")
    undelivered = ended(app, webhook_completed=f"http://{receiver.host}/never")
    for _ in range(2):
        assert [create(app, headers=WAIT).status_code for _ in range(2)] == [201] * 2
        wait_for(lambda: len(receiver.bodies("/late")) == len(receiver.bodies("/never")) == 2, 5)
    assert app.http.get(undelivered).status_code == 200


def test_unused_uploads_stay_and_later_ones_get_429(app, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 25_000)

    def upload():
        return app.http.post("/files", files={"content": b"x" * 10_000})

    unused = upload().json()["urls"]["get"]
    for _ in range(3):
        assert create(app, HI | {"images": [upload().json()["urls"]["get"]]}, WAIT).status_code == 201
    assert [upload().status_code for _ in range(2)] == [201, 429] and app.http.get(unused).status_code == 200


def test_cancel_after(app, monkeypatch):
    for text in ("soon", "4", "1s1m", "-5"):
        assert create(app, headers={"Cancel-After": text}).json()["detail"].startswith("Cancel-After: should be")
    assert list(map(headers.seconds_to_live, ["", "30", "90s", "5m", "1h30m45s"])) == [None, 30, 90, 300, 5445]
    monkeypatch.setattr(headers, "MIN_LIFETIME_SECONDS", 0)
    running = create(app, HELD, WAIT | {"Cancel-After": "0.2s"}).json()
    assert running["status"] == "canceled" and "Cancel-After" in running["logs"]
    assert create(app, HI, WAIT | {"Cancel-After": "1m"}).json()["status"] == "succeeded"
    held(app)
    waiting = create(app, HI, WAIT | {"Cancel-After": "0.05"}).json()
    assert (waiting["status"], waiting["started_at"]) == ("canceled", None)


def test_the_list_between_two_times(app, monkeypatch):
    monkeypatch.setattr(api, "PAGE_COUNT", 1)
    times = [create(app, headers=WAIT).json()["created_at"] for _ in range(4)]

    def listed(query):
        page = app.http.get(f"/predictions?{query}").json()
        rest = listed(page["next"].partition("?")[2]) if page["next"] else []
        return [one["created_at"] for one in page["results"]] + rest

    assert listed(f"created_after={times[1]}&created_before={times[3][:-1]}+00:00") == [times[2], times[1]]
    assert listed("created_after=2020-01-01&created_before=") == times[::-1]
    assert listed(f"created_after={times[0][:-1]}-01:00") == []
    assert app.http.get("/predictions?created_after=today").json()["detail"].startswith("created_after: ")


def test_a_forms_empty_values_count_as_unset(app):
    def asked(inputs, **more):
        assert create(app, inputs, WAIT, **more).json()["status"] == "succeeded"
        return app.backend.calls[-1].request

    names = app.client.models.get("a/b").latest_version.openapi_schema["components"]["schemas"]["Input"]["properties"]
    optional = [name for name in names if not name.endswith("system_prompt")]
    envelope = ("version", "stream", "webhook", "webhook_completed", "webhook_events_filter")
    for empty in ("", [], {}, [""], [None]):
        assert asked(dict.fromkeys(optional, empty) | HI, **dict.fromkeys(envelope, empty)) == asked(HI)


def test_an_empty_value_still_turns_a_default_off():
    with serving(system_prompt="Be a pirate.", stop=["."]) as app:
        app.client.run("a/b", input=HI | {"system_prompt": "", "stop": []})
        request = app.backend.calls[-1].request
        assert not request.system_prompt and not request.stop


def test_age_counts_from_the_end(app, monkeypatch):
    monkeypatch.setattr(store, "MAX_SECONDS", 0.05)
    running, waiting = held(app), app.client.predictions.create("v", HI)
    waiting.cancel()
    wait_for(lambda: [one.id for one in app.client.predictions.list()] == [running.id], 5)


@pytest.mark.parametrize(("bound", "value", "sizes"), [("PAGE_COUNT", 2, [2, 1]), ("PAGE_BYTES", 1, [1, 1, 1])])
def test_pages(app, monkeypatch, bound, value, sizes):
    monkeypatch.setattr(api, bound, value)
    ids = [create(app, headers=WAIT).json()["id"] for _ in range(3)]
    pages = list(replicate.paginate(app.client.predictions.list))
    assert list(map(len, pages)) == sizes and [one.id for page in pages for one in page] == ids[::-1]
    assert app.http.get("/predictions?cursor=x").status_code == 422


def test_files_reach_the_engine(app, monkeypatch):
    picture, asked, stream = disc("red", "BMP"), [], app.engine.stream

    def without_images(request, **options):
        asked.append(request.images)
        return stream(request.updated(images=[]), **options)

    monkeypatch.setattr(app.engine, "stream", without_images)
    app.client.run("a/b", input=HI | {"images": [io.BytesIO(picture)]})
    echoed = create(app, HI | {"images": [data_url(picture)]}, WAIT).json()["input"]["images"]
    assert asked == [[picture], [data_url(picture)]] and echoed == ["data:image/png;base64,..."]

    file = app.client.files.create(io.BytesIO(picture), filename="red.bmp", metadata={"by": "me"})
    assert (file.name, file.size, file.metadata) == ("red.bmp", len(picture), {"by": "me"})
    assert app.client.files.get(file.id) == app.client.files.list()[0] == file and app.client.files.delete(file.id)
    with pytest.raises(ReplicateError, match="images: names no uploaded file"):
        app.client.run("a/b", input=HI | {"images": [file.urls["get"]]})


def test_bad_uploads(app, monkeypatch):
    def upload(**options):
        response = app.http.post("/files", **options)
        return response.status_code, response.json().get("detail", "").partition(":")[0]

    monkeypatch.setattr(files, "MAX_IMAGE_BYTES", 100)
    assert upload(json={}) == upload(content="x", headers={"Content-Type": "multipart/form-data"}) == (422, "body")
    assert upload(content="x\r\n" * 9, headers={"Content-Type": "multipart/form-data; boundary=b"}) == (422, "body")
    assert upload(files={"other": b"x"}) == (422, "content")
    for metadata in ("[]", '{"a": NaN}'):
        assert upload(files={"content": b"x"}, data={"metadata": metadata}) == (422, "metadata")
    assert upload(files={"content": b"x" * 101}) == upload(files={"content": b"x" * 70_000}) == (413, "content")
    monkeypatch.setattr(files, "MAX_ARRIVING_BYTES", 1000)
    assert upload(files={"content": b"x" * 2000})[0] == 429
    assert upload(files={"content": b"x" * 100}) == (201, "")


def test_webhooks_come_in_order_and_signed(app, receiver):
    held(app, webhook=f"http://{receiver.host}/all?sig=a%2Fb", webhook_events_filter=["start", "output", "completed"])
    wait_for(lambda: len(receiver.bodies("/all?sig=a%2Fb")) >= 2, 5)
    app.released.set()
    wait_for(lambda: receiver.bodies("/all?sig=a%2Fb")[-1]["completed_at"], 5)
    start, *middle, end = receiver.bodies("/all?sig=a%2Fb")
    assert not start["output"] and all(one["output"] and one["status"] == "processing" for one in middle)
    assert end == app.http.get(end["urls"]["get"]).json() and "".join(end["output"]) == TEXT
    for sent, body in receiver.received["/all?sig=a%2Fb"]:
        replicate.webhooks.validate(headers=sent, body=body, secret=app.client.webhooks.default.secret())


def test_the_last_webhook_is_retried_and_follows_a_listed_redirect(app, receiver, monkeypatch):
    monkeypatch.setattr(webhooks, "RETRY_SECONDS", [0.01])
    receiver.replies["/flaky"] = [(503, ""), (307, "/moved")]
    create(app, {"top_p": 0}, webhook_completed=f"http://{receiver.host}/flaky")
    assert [body["status"] for body in wait_for(lambda: receiver.bodies("/moved"), 5)] == ["failed"]
    first, second = (sent["webhook-id"] for sent, _ in receiver.received["/flaky"])
    assert first == second


def test_webhooks_go_to_no_other_host(app, receiver):
    unlisted = f"http://localhost:{receiver.server_port}/unlisted"  # The same receiver, under another name.
    refused = create(app, webhook=unlisted)
    assert refused.status_code == 422 and "SPOUT_ALLOWED_HOSTS" in refused.json()["detail"]
    receiver.replies["/away"] = [(307, unlisted)]
    url = create(app, webhook_completed=f"http://{receiver.host}/away").json()["urls"]["get"]
    assert "redirects to localhost" in wait_for(lambda: app.http.get(url).json()["logs"], 5)
    assert "/unlisted" not in receiver.received


def test_each_prediction_is_logged_with_its_counts(app, monkeypatch):
    lines = []
    monkeypatch.setattr(logging.getLogger("spout.requests"), "info", lambda _, line: lines.append(line))
    cancelled = held(app)
    cancelled.cancel()
    done = app.client.predictions.create("v", HI)
    list(done.stream())
    done.reload()
    records = {record["id"]: record for record in map(json.loads, lines)}
    fields = ("status", "finish_reason", "completion_tokens")
    assert [records[cancelled.id][name] for name in fields] == ["canceled", "cancelled", 3]
    assert [records[done.id][name] for name in fields] == ["succeeded", "stop", done.metrics["completion_tokens"]]
    assert records[done.id]["prompt_tokens"] == done.metrics["prompt_tokens"] > 0
    assert done.urls["stream"].partition("=")[2] not in "".join(lines)
